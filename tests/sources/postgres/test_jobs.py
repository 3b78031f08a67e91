"""A mirror's table takes the jobs that keep its rows, and no other."""

TABLE = "/v1/tables/public.t"


def test_no_job_makes_a_copy_differ_until_its_mirror_is_removed(mirror):
    http = mirror.http
    mirror.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (2)")
    http.put(TABLE, json={"columns": [{"name": "id", "type": "INT"}], "primary_key": ["id"]}).ok()
    begun_earlier = http.post(f"{TABLE}/replaces").ok()["id"]
    mirror.start("public.t")
    http.put(f"{TABLE}/tags/copied").ok()
    refusals = [
        http.post(f"{TABLE}/delete", json={"where": "id = 1"}),
        http.post(f"{TABLE}/rows", json=[], op="replace"),
        http.post(f"{TABLE}/replaces"),
        http.post(f"{TABLE}/replaces/{begun_earlier}/finish", json={"rows": 0}),
        http.post(f"{TABLE}/restore", json={"as_of": "copied"}),
    ]
    for refusal in refusals:
        assert "by the mirror m; change the rows there" in refusal.error(409)
        assert "@" not in refusal.error(409).partition("://")[2].partition(":")[2]  # It shows no password.

    http.request("DELETE", f"{TABLE}/jobs/{begun_earlier}").ok()
    http.request("DELETE", f"{TABLE}/tags/copied").ok()
    http.request("PATCH", TABLE, json={"changes": [{"set": {"option": "bucket", "value": "7"}}]}).ok()
    mirror.sql("DELETE FROM t WHERE id = 2; INSERT INTO t VALUES (3)")
    mirror.catch_up()
    http.post(f"{TABLE}/purge").ok()
    mirror.sql("INSERT INTO t VALUES (4)")
    assert mirror.check("public.t").num_rows == 3

    http.request("DELETE", "/v1/sources/m").ok()
    assert http.post(f"{TABLE}/delete", json={"where": "id = 1"}).ok()["rows"] == 1
