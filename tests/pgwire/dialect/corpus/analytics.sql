select date_trunc('month', day)::date c, count(*), count(*) filter (where flag) * 100.0 / count(*) from t group by 1 order by 1
select small, sum(n), grouping(small) from t group by rollup (1) order by 1, 3
select small s, flag f, sum(n) from t group by cube (s, f)
select small s, flag f, sum(n) from t group by grouping sets ((s), (f), ())
select small, count(*) from t group by small, rollup(flag)
select count(*) from t group by ()
select n / 10, count(*) from t group by n / 10 having n / 10 > 1
select n / $1, count(*) from t group by n / $1 -- 10
select price / 3, count(*) from t group by price / 3
select round(price / 3, 2), count(*) from t group by price / 3
select price / 3, count(*) from t group by price
select sum(price) / sum(n), avg(price) / avg(n), avg(n) * 1.5, avg(price) - avg(n) from t
select small, sum(price) / sum(sum(price)) over () from t group by small
select small, round(100.0 * count(*) / sum(count(*)) over (), 2) from t group by small
select id, avg(price) over (order by id rows between 1 preceding and current row) from t
select id, sum(n) over (order by day range between interval '1 year' preceding and current row) from t
select id, sum(n) over (order by price range between 5 preceding and 1.5 following) from t
select id, sum(n) over (order by n range between '10' preceding and current row) from t
select id, sum(n) over (order by small groups between 1 preceding and current row exclude ties) from t
select id, sum(n) over (order by id rows $1 preceding) from t -- 1
select id, rank() over (order by n desc), lag(n, 1, 0) over w, lead(price) over w, nth_value(name, 2) over w from t window w as (order by id)
select id, (n - lag(n) over (order by id))::numeric / nullif(lag(n) over (order by id), 0) from t
select id, string_agg(name, ',') over (order by id), array_agg(n) over (order by id) from t
select id, sum(n) over (w rows unbounded preceding) from t window w as (partition by small order by id)
select distinct on (small) small, id from t order by small, id desc
select distinct on (date_trunc('year', at)) id from t order by date_trunc('year', at), id
select t.id, x.* from t left join lateral (select label from u where u.id <= t.id order by id desc limit 1) x on true
select t.id, x.* from t left join lateral (select label from u where u.id <= t.id) x on x.label <> t.name
select t.id, e from t left join lateral unnest(tags) e on true
select t.id, e from t left join unnest(tags) e on e > 1
select id, g from t, generate_series(1, small) g
select id, (select max(label) from u where u.id < t.id), exists (select from u where u.id = t.id) from t
select id, (select price / count(*) from u where u.id <= t.id) from t
select id from t where n > (select avg(n) from t)
select id from t where price > (select avg(price) from t x where x.small = t.small)
select id from t where (id, small) in (select id, 1 from u)
select id from t where (n, small) not in (select id, 1 from u)
select id from t where (id, small) = (select 1, 1)
select id from t where n not in (select null::int)
select id from t where name like any (select label from u)
select id from t where name ilike any (array['a%', 'b%'])
select id from t where id = any (select unnest(array[1,2]))
select id from t where id = any (array(select id from u))
select id from t where id = any ((select tags from t where id = 1)::int[])
select id from t where id in (values (1), (2))
with recursive r(n, p) as (select 1, array[1] union all select n + 1, p || (n + 1) from r where n < 4) select * from r
with recursive r as (select 1000.00 v, 0 i union all select round(v * 1.05, 2), i + 1 from r where i < 5) select * from r
with recursive r as (select 1000.00 v, 0 i union all select v * 1.05, i + 1 from r where i < 5) select * from r
with recursive r as (select date '2020-01-30' d union all select d + 1 from r where d < '2020-02-02') select * from r
with recursive a as (select 1 x union select 2) select * from a
with t as (select id + 1 id from t) select * from t
with "A" as (select 1 x), a as (select 2 x) select * from "A", a
with "T" as (select 77 id) select id from t
select "A".id, a.id from t "A" join u a on a.id = "A".id + 1
select (select "A".id from u a where a.id = 9) from t "A"
select 1 union select 2.5 union all select null order by 1 desc
select id from t except all select id from u intersect select 1
(select id from t order by id limit 1) union all (select id from u order by id desc limit 1)
select * from t full join u using (id)
select t.id, u.id, v.id from t, u right join u v on v.id = u.id + 1
select id from t order by -n
select id, -n n from t order by n + 0
select id from t order by flag desc, random() * 0, id limit all offset 1
select id from t order by id limit null
select id from t order by id limit 1.5
select id from t order by id offset 1 rows fetch next $1 rows only -- 2
select id from t order by id limit (select 2)
select id from t order by (1)
select n + 1 as m from t where m > 1
select n as a, a + 1 from t
select small, count(*) c from t group by 1 having c > 1
select small, n from t group by small
select 1 from t having count(*) > 1
select count(distinct (small, flag)), count(distinct small), count(t.*), count(t) from t
select count(u.*) from t left join u using (id)
select array_agg(distinct small order by small desc), string_agg(distinct name, ',' order by name) from t
select array_agg(distinct n), string_agg(distinct name, ',') from t
select string_agg(distinct n::text, ',' order by n::text), json_agg(distinct small) from t
select array_agg(n) filter (where n > 100), json_agg(n) filter (where false), sum(n) filter (where false) from t
select percentile_cont(0.5) within group (order by price), percentile_disc(0.5) within group (order by price), percentile_cont(array[0.25,0.9]) within group (order by n desc), mode() within group (order by small) from t
select percentile_cont(0.5) within group (order by moment - at) from t
select percentile_disc(0.3) within group (order by n desc) from t
select percentile_cont($1) within group (order by n) from t -- 0.5
select stddev(ratio), var_pop(ratio), corr(n, ratio), regr_slope(n, ratio) from t where id = 1
select avg(moment - at), max(at - day), sum(at - day) from t
select min(tags), max(code), bool_or(flag), max(day) - min(day) from t
select d::date, count(id) from generate_series('2020-03-07'::date, '2020-03-10', '1 day') d left join t on day = d::date group by 1 order by 1
select generate_series(timestamptz '2020-03-08 00:00', '2020-03-08 05:00', '1 hour')
select generate_series(date '2020-01-31', date '2020-05-31', interval '1 month')
select generate_series(timestamp '2020-01-31', timestamp '2020-05-31', interval '1 month')
select generate_series(1, 3), generate_series(1, 2)
select generate_series(1, 3, 0)
select generate_series(3, 1), generate_series(1, null)
select unnest(tags) x, count(*) from t group by 1
select unnest(tags) / 2.0 from t
select unnest(array['abc','de']) x order by x desc
select substr(unnest(array['abc','de']), 2)
select * from unnest(array[1,2], array['a']) with ordinality x(a, b, c)
select (u).label, row_to_json(u), to_jsonb(u) from u
select row_to_json(t) from t
select json_agg(x) from (select id, price, day, ratio from t order by id) x
select e ->> 'a' from jsonb_array_elements('[{"a":1},{"a":"x"}]') e
select to_timestamp(floor(extract(epoch from moment) / 300) * 300), floor(extract(epoch from at) / 60) * 60 from t
select extract(epoch from moment - at) / 3600, extract(epoch from moment) * 1000, extract(year from age(day, '1990-05-05')) from t
select case when n > 0 then 1 / (n - 10) else 0 end from t where id > 1
select case when name ~ '^\d+$' then name::int end from t
select id from t where day between '2020-01-01' and now() and moment < current_date and at >= day
select id from t where price = $1 or ratio = $2 or big = $3 -- 1.250 | 2.5 | -5
select id from t where $1::text is null or name like '%' || $1 || '%' -- nn
select id from t where moment > now() - $1::interval and moment > now() - $2 * interval '1 day' -- 100 years | 40000
select coalesce($1, n), case when $2 then 1 end, $3 + 1.5 from t -- 5 | t | 2.25
select id from t where name = any($1) and id <> all($2) -- {Ann,Bob} | {2}
select date_trunc($1, moment), count(*) from t group by date_trunc($1, moment) -- day
select id from t where big > 1.5 and big < 9000000000000000000.5
select id from t where price in (1.25, 20.1, 3) or n in (10.0, '20')
select id from t where ratio in (select price::float4 from t)
select 1 from t where tags = '{1,2}' or tags > array[2] or tags @> '{3}'
select x from (values (1), (null), (2.5)) v(x) order by x desc
select 1 as "", 2
select id as "a.b", n value from t
select * from (select 1 a, 2 a) s
select ntile(2) over (order by id), percent_rank() over (order by n), cume_dist() over (order by n) from t
select first_value(n) over (order by n desc), last_value(n) over (order by n) from t
select width_bucket(price, 0, 100, 10), width_bucket(n, array[5, 15, 30]) from t
select small, sum(n) from t group by small order by sum(price) / count(*) desc
select small, avg(n) from t group by small having avg(n) > 15.5
select avg(distinct n), sum(distinct price), avg(n) filter (where flag) from t
select 'a' from t group by 1
select 5 x, count(*) from t group by x
select null::int x, count(*) from t group by rollup(x)
select count(*) from t group by 1 + 1
select case when grouping(small) = 1 then 'all' else small::text end, count(*) from t group by rollup(small)
select coalesce(name, 'none') name, count(*) from t group by rollup(coalesce(name, 'none'))
select substr(name, 1, 1), count(*) from t group by substr(name, 1, 1)
select price * 2 * 1.5, count(*) from t group by price * 2
select n + 1 + 2.5, count(*) from t group by n + 1
select distinct price / 3 from t order by price / 3
select code, code = 'a', code || '|', length(code), concat(code, '|'), code::text from (values ('a'::char(3))) v(code)
select id from t where at > timestamptz '2020-03-08 01:30:15.1' and day between timestamptz '2020-03-08 00:00' and now()
select id, price > 1.246, price >= 1.254, 1.25 = price, price = 1.251, n < 10.4, n <= 9.6, n between 9.5 and 19.9, not small = 1.0 from t
select id from t where id = any($1::int8[]) -- {1,9000000000,NULL}
select t::text, md5(t.*::text), row(name, 'a "b', null, '')::text from t
select '{"a":{"-1":[1,2]}}'::json #>> '{a,-1,-2}', '[1]'::json #> '{x}', '[1]'::json #> '{}', '{"a":1}'::json #> '{b,c}', json_extract_path_text('{"a":["x"]}', 'a', '0'), '[1]'::json #> '{NULL}'
select regexp_replace(name, $1, $2, 'g'), name ~ $1 from t -- \yA(n) | \&-\1\\\x
select percentile_cont(array[0.25, 0.5]) within group (order by moment - at) from t
select (date '2020-01-01', date '2020-02-01') overlaps (date '2020-01-05', null), (at, at) overlaps (at, at), (day, interval '1 day') overlaps (at, interval '1 hour') from t
select justify_days(interval '65 days 30 hours')::text, justify_interval(interval '-35 days 30 hours')::text, justify_days(interval '1 mon -5 days')::text
select (select 1 where $1::text is not null) / 3.0, (select max(price) from t) / (select count(*) from u) -- a
select name::date from t where id = 1
select t.id from t join u "T" on "T".id = t.id + 1
select lpad('a', null, ''), overlay('abc' placing 'x' from 2 for null), overlay('abcdef' placing 'x' from 2 for -1), case when true then 'a'::char(2) else 'b'::text end
select (timestamptz '2020-10-31 01:30' + interval '1 day')::text, date_trunc('hour', timestamptz '2020-11-01 05:30Z')::text, date_trunc('hour', timestamptz '2020-11-01 05:30Z', 'America/New_York')::text
select coalesce(price, price / 0) + 5 from t where id < 3
select bool_and(b >= p) from (select b, lag(b) over () p from (select random() a, random() b from generate_series(1, 50) order by b) x) y
select trim_array(tags, 1), get_byte('abc', 1), min_scale(price) from t where id < 3
select avg(price) / avg(n), avg(price * 1.1 / 3), 100 / 0.000000003, 1 / (1 / 3.0), div(1e30, 7), (id || '000000000000.12345678')::numeric / 3 from t group by id
select sum(price) / sum(n), avg(price) / avg(n), avg(n) * 1.5, avg(price) - avg(n) from t
select avg(price / n), sum(price / n), sum(price * ratio), avg(price * 1.1 / 3), sum(price / 3 * n) from t
