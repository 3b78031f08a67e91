create table W (ID int primary key, F float, r real, d numeric, m numeric(6,2), v varchar(3), b bytea, ok bool, a int[], z timestamp with time zone, s time, "Mixed" text, p double precision)
insert into w values (1, 0.1, 0.1, 1.123456789, 1.005, 'abc', '\x00ff', 'yes', '{1,2}', '2020-01-01 12:00', '01:02:03.5', 5)
insert into w (id, m, a) values (2, default, array[1.5]), (2.5, '7', null) returning id, m, m / 3, b, ok, "Mixed"
insert into w (id, v) values (4, 'abcd')
insert into w (id, ok) values (4, 1)
insert into w (id) values ('x')
insert into w (id) values (4, 5)
insert into w (nope) values (4)
insert into w (id, d, z, a, b, f) values ($1, $2, $3, $4, $5, $6) -- 4 | 0.123456789012345678 | 2020-01-01 | {3} | \x02 | 1e300
insert into w (id, a, "Mixed", m) select id + 10, '{9}', ratio, $1 from t where ratio is not null -- 2.345
insert into w as x (id, m) values ($1, $2) on conflict (id) do update set m = x.m + excluded.m / $3 where x.id < $4 -- 1 | 10 | 4 | 5
insert into w (id) values (1) on conflict do nothing
update w set f = id / 2, ok = id > 2 or id = 1, a = '{}', v = $1 where id < $2 returning id, f -- x | 4
update w set (f, r) = (1, 2), m = default where id = 3
update w set (f, v) = (select ratio, code from t where t.id = w.id) where id = 1
update w x set "Mixed" = label from u where u.id = x.id
with gone as (select 11 as id) delete from w using gone where w.id = gone.id returning w.id
merge into w using (select $1::int as k union all select 50) s on id = k when matched and k > $2 then update set m = $3 when not matched then insert (id, ok) values (k, 'off') -- 2 | 0 | 3.14159
alter table w add column extra float default null
alter table w add more numeric(4,1)
update w set extra = 0.1, more = 1.25
create table w2 as select id, id / 2 as half, m * 2 as twice, lower(v) from w
select * from w2
truncate w2
drop table if exists W2
CREATE TABLE IF NOT EXISTS "Pd" (index BIGINT, "a b" FLOAT(53), ts TIMESTAMP WITHOUT TIME ZONE NOT NULL, t3 timestamp(3) with time zone, tm time without time zone, cv character varying(4), c character(1), key text, nm numeric(5), sm int2, ar text array, fl float[], CONSTRAINT pk PRIMARY KEY (index))
INSERT INTO "Pd" (index, "a b", ts, t3, c, fl) SELECT p0::BIGINT, p1::FLOAT, p2::TIMESTAMP WITHOUT TIME ZONE, p2::timestamptz, 'a', '{0.1}' FROM (VALUES (1, 0.1, '2020-01-01 00:00:00.1236', 0), (2, 'Infinity'::float, '2020-01-02', 1)) AS imp_sen(p0, p1, p2, sen_counter) ORDER BY sen_counter RETURNING "Pd".index, "Pd".index AS id__1
insert into "Pd" (index, ts, nm, sm, key, ar) values (3, now()::date - current_date + date '2020-01-01', 2.5, -2.5, true, array['a']), (4, '2020-01-01T01:02:03Z', -1e2, 1e1, 1.50, '{}')
insert into "Pd" (index, ts, sm) values (5, '2020-01-01', 40000)
insert into "Pd" (index, ts, nm) values (5, '2020-01-01', 100000)
insert into "Pd" (index) values (5)
insert into "Pd" (index, ts) (select 6, '2020-01-01')
insert into "Pd" (index, ts) with s as (select 7 as k) select k, date '2020-01-01' from s on conflict (index) do nothing
with s as (select 8 as k) insert into "Pd" (index, ts) select k, timestamptz '2020-01-01 00:00+00' from s
insert into "Pd" (index, ts) values ((select max(index) + 1 from "Pd"), '2020-01-01') returning *
insert into "Pd" (index, ts, key) values (1, '2021-01-01', 'z') on conflict (index) do update set key = excluded.key || "Pd".index, ts = excluded.ts returning key
update "Pd" set nm = index / 2.0, "a b" = "a b" * 2, key = key || '!' where index = any($1) -- {1,3}
update "Pd" as p set sm = (select count(*) from u where u.id < p.index) where not exists (select 1 from u where u.id = p.index)
update only "Pd" set (key) = row('q') where index = 2
update "Pd" set cv = v.x from (values (1, 'a'), (2, 'b')) as v(k, x) where index = v.k returning v.x, index
delete from "Pd" where index in (select id from u) and index > 1 returning index / 2
merge into "Pd" p using (values (1, 'm'), (20, 'n'), (3, null)) s(k, x) on p.index = s.k when matched and x is null then delete when matched then update set key = x when not matched and k > 50 then do nothing when not matched then insert values (k, 1.5, '2020-01-01')
select * from "Pd"
alter table "Pd" add column if not exists f2 float
alter table "Pd" alter column sm type int8
alter table "Pd" alter cv set data type character varying(9)
alter table "Pd" rename column key to Key2
alter table "Pd" drop column nm
alter table "Pd" add n2 numeric, add column b2 bytea
select * from "Pd"
create table c1 (a, b) as values (1, 'x')
table c1
create table c2 as select 1.5 as x, avg(n) as a, sum(n) s, max(code) c, null as z from t with no data
table c2
create table c3 as (select id, price / 3 as p from t)
table c3
