select * from t
table u
values (1, 'a'), (2.5, null) order by 1 desc limit 1
select 1 as "A", 2 as B, 3 as b, ID, t.N, (n), n::text, 1::int, 'a'::varchar, case when true then 1 end, case when true then 1 else n end, (select max(id) from t), exists(select 1), array[1], -n, tags[1], interval '1 day', date '2020-01-01', trim(name), n is null, coalesce(n, 0), cast(n + 1 as bigint) from t
select count(*), count(n), count(distinct small), sum(n), sum(small), sum(big), sum(price), sum(ratio), avg(n), avg(big), avg(price), avg(ratio), min(name), max(code), max(price), min(at), bool_and(flag), bool_or(flag), every(flag), bit_or(n) from t
select count(*), sum(n), avg(n), array_agg(n), string_agg(name, ','), max(n) from t where false
select round(stddev(n), 6), round(var_pop(price), 6), round(stddev_pop(ratio)::numeric, 6), round(corr(n, ratio)::numeric, 6), stddev(n) filter (where id = 1), corr(n, n) filter (where id = 1) from t
select string_agg(name, ',' order by name desc), array_agg(n order by n desc), array_agg(distinct small order by small), string_agg(name, id::text order by id), count(*) filter (where flag), avg(n) filter (where id > 1), sum(at - day), avg(distinct small) from t
select percentile_cont(0.5) within group (order by n), percentile_disc(0.25) within group (order by price desc), percentile_cont(array[0.25, 0.75]) within group (order by price), mode() within group (order by small) from t
select id, row_number() over (order by n desc), rank() over w, sum(n) over (w rows between 1 preceding and current row), avg(n) over (partition by flag), lag(n, 1, 0) over w, ntile(2) over w, first_value(name) over (order by name desc), count(*) over (order by at range '1 day' preceding) from t window w as (order by id)
select n from t order by n desc
select n from t order by n nulls first limit 2 offset 1
select id from t order by id offset 1 rows fetch first 2 rows only
select id from t order by id fetch first row only
select id from t order by id limit all
select id from t order by id limit null
select -id as id from t order by id
select -id as id from t order by id + 0
select n / 20 as n, count(*) from t group by n order by 1, 2
select n / 20 as bucket, count(*) from t group by bucket having count(*) > 0 order by bucket
select flag, small, grouping(flag, small), sum(n) from t group by rollup (flag, small)
select flag, count(*) from t group by grouping sets ((flag), ())
select id, name, count(*) from t group by id
select name, count(*) from t
select distinct small from t order by small
select distinct small from t order by id
select distinct on (small) small, id from t order by small, id desc
select n as a, a + 1 from t
select id from t, u
select nope from t
select x.id from t
select * from nope
select * from t join u using (id)
select * from t natural full join u
select t.id, u.id, label from t left join u on u.id = t.id and u.id = any(t.tags), (values (1)) v(one)
select * from (t join u using (id)) j where j.id = 1
select a.id from t a join (u b join u c on b.id = c.id) on a.id = b.id cross join u d
select * from (select id, id, 1, 2 from t) s
select x from t as r(x) where x in (select id from u) and x not in (5, 6) and exists (select from u where u.id = x)
select id, (select label from u where u.id = t.id), id > all (select id from u where id < 2), l.* from t, lateral (select n * 2 as twice) l
select (select id from t)
select (1, null) = (1, null), (1, 2) < (1, 3), (1, 2) <> (1, 2), (id, n) in ((1, 10), (2, 5)), (id, small) in (select id, 1 from u), row(1, null) is null, (1, null) is not distinct from (1, null) from t
select flag is true, flag is not false, flag is unknown, n isnull, n notnull, n between symmetric 25 and 5, n not between 1 and 15, not flag = false, n is distinct from 10, case small when 1 then 'a' else 'b' end, n>-1, n=-1 from t
select 1 union select 2.5 union all select null order by 1
select 'a' union select name from t except select 'Bob' order by 1 limit 2
select 1 union select 2 intersect select 3
(select id from t order by id limit 1) union all (select id from u order by id desc limit 1) union all values (7)
select 1 union select 'a'::text
select 1 union select 1, 2
select ((select 1) union (select 1)), ((select 2)) + 1, 1 in ((select 1)), 1 in (values (1))
with recursive r(i, s) as (select 1, 'a'::text union all select i + 1, s || i from r where i < 4) select * from r
with recursive r(i) as (select 1::numeric union all select i * 10 from r where i < 1000) select * from r
with t as (select id from t where id < 3), v as materialized (select * from t) select * from v
select from t
select 1 where 1
select 1 +
select (1
select * from
select 1 from t where
select 1 from t order by
select 'a
selec 1
select 1, from t
select /* a /* nested */ comment */ 1 -- more
select 1 as select, 2 "from", 3 value, 4 name, t.at from t
select * from t limit -1
with recursive r(i) as (select 1.0 union all select i * 1.5 from r where i < 5) select * from r
select t.*, count(u.id) from t left join u on u.id <= t.id group by t.id order by t.name
select n / 3.0, sum(price) / sum(n), avg(n) * 2 from t group by n / 3.0
select (price / 3)::text is null, round(avg(price) / avg(n), 4) from t group by price / 3
select (select avg(n) from t) / 2, (select sum(price) from t where t.id <= u.id) / id from u
select sum(n) over w, avg(price) over w from t window w as (order by id rows between unbounded preceding and 1 following exclude current row)
select count(*) from t where (n > 10 and flag) or not (name like 'A%' or n is null)
select 1 as x from t order by null::int, 1 + 1
select id from t where id in (select '1'::int) order by (id) desc
select sum(n) filter (where id > 1) * 2, max(tags), count(t.*), count(u) from t left join u using (id)
select u.label, x from u, lateral (values (u.id), (u.id + 1)) v(x)
select * from (values (1)) a(x) join (values (1, 2)) b(x, y) using (x) right join u on u.id = x
select current_user is not null, pg_typeof(1.5)::text, 1 between 0 and 2 and true, not true is null, - - 1, +2
select first, last, key, filter, "order", date, text, format, values from (select 1 first, 2 as last, 3 as key, 4 as filter, 5 "order", 6 as date, 7 as text, 8 as format, 9 as values) s
select * from t offset 1 limit 0
select lag(name, 1, 'x') over (order by id), nth_value(n, 2) over (order by id), percent_rank() over (order by n), max(price) over () from t
select case when n = 10 then 0 else 100 / (n - 10) end, 100.0 / nullif(n - 10, 0) from t
select * from (select * from (select * from (select * from (select * from (select * from (select * from (select * from (select * from (select * from (select * from (select * from (select * from (select * from (select * from (select * from u) s) s) s) s) s) s) s) s) s) s) s) s) s) s) s
select coalesce(name, 'x'), coalesce(code, name), coalesce(code, 'x'), nullif(n, 10), nullif(price, 0), case when flag then code end, least(name, 'B'), coalesce(small, big), coalesce(ratio, price) from t
select id from t order by flag desc, name desc nulls last, id
select count(*) over (), count(n) over (order by n desc), sum(n) over (order by n range between 10 preceding and 10 following), last_value(id) over (order by n desc) from t
select 1 from t having count(*) > 1
select count(*) from t group by ()
select flag, small, count(*) from t group by cube (flag, small)
select flag as f, count(*) from t group by rollup (f)
select n from t except all select 10 intersect select 10
select null union select null
select * from (select null as a, 'x' as b) s where b = 'x'
select 1 where 'a' in ('a', 'b') and 1 not in (2, null) is null
select id from t where day between '2020-01-01' and now() and at < current_date and moment <= '2030-01-01' and n in (10, 20.0) and ratio in (0.5)
select (select count(*) from u where id > n / 10) from t
select t.id from t where exists (select 1 from u t where t.id = small)
select "t"."id" "ID", 2 "id" from "t" order by "ID"
select 1 limit 1.5
select 1 union
select * from t join u
select * from t limit 1 limit 2
select 1 from t group by
select 1 2
select count(*) from t, t
select * from u natural join u v where label > 'p' fetch next 5 rows only
select sum(100 / (n - 10)) filter (where n <> 10), avg(price / (n - 10)) filter (where n <> 10), max(name::int) filter (where name ~ '^\d+$') from t
select jsonb_object_agg(name, n) filter (where name is not null), array_agg(distinct 100 / (n - 10)) filter (where n <> 10), string_agg(distinct lower(name), ',' order by lower(name) desc) filter (where id < 3) from t
select id, sum(100 / (n - 10)) filter (where n <> 10) over (order by id), count(n + 1) filter (where id in (select id from u)) over () from t
