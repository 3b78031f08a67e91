select $1 -- a
select $1::int + $2, $1 -- 1 | 2
select id from t where id = $1 and n > $2 and name <> $3 and price < $4 and ratio < $5 and flag = $6 -- 1 | 0 | x | 1.2500001 | 9 | t
select id from t where day >= $1 and at < $2 and moment > $3 and code = $4 and small = $5 -- 2020-01-01 | 2030-01-01 | 2020-01-01 00:00+02 | ab | 1
select id from t where id in ($1, $2) or n between $3 and $4 or name like $5 or name ~ $6 -- 1 | 2 | 0 | 1 | \_% | ^x
select id from t where id = any($1) and name <> all($2) and tags @> $3 and price = any($4) -- {1,2} | {x} | {1} | {1.25,2.123456}
select id from t order by id limit $1 offset $2 -- 2 | 1
select price * $1, price + $2, n / $3, $4 - ratio from t -- 1.23456789 | 100000000000000000000.5 | 3 | 1
select $1::numeric, $2::numeric(5,1), $3::numeric -- 0.12345678901234567890123456789 | 1.25 | 1e5
select coalesce(n, $1), case when $2 then big else $3 end, greatest($4, day), nullif(name, $5) from t -- 1 | t | 2 | 2021-01-01 | Bob
select lower($1), substr($2, $3::int, $4), length($5), round(price, $6), $7 || name, abs($8) from t -- A | abc | 2 | 1 | é | 1 | x | -1
select date_trunc($1, at), to_char(at, $2), at + $3, moment at time zone $4, at - $5 from t -- month | YYYY | 1 day | UTC+2 | 2020-01-01
select date_trunc($1, at), count(*) from t group by 1 -- year
with s as (select id as k, price as p from t) select k from (select * from s) x where k = $1 and p > $2 -- 1 | 0.5
select id from t where $1 in (select id from u) and (id, n) = ($2, $3) -- 1 | 1 | 10
select * from generate_series(1, $1) -- 2
select * from unnest($1::int[], $2::text[]) -- {1,2} | {a,b}
select id from t where $1::int is null or n = $1 -- NULL
select n from t union select $1 -- 5
select $1::bytea, $2::uuid, $3::jsonb -> $4::text, $5::interval, $6::time -- \x00ff | a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11 | {"a": 1} | a | 1 day | 01:02
select string_agg(name, $1 order by id), percentile_cont($2) within group (order by n) from t -- , | 0.5
select $1::text -- '; drop table t
select $1::int where $2 -- 1 | t
select $1 = $2, $3 || $4 -- a | a | b | c
select id from t where at > now() - $1::interval * $2 and day + $3::int > $4 -- 1 day | 100000 | 1 | 2000-01-01
select array[$1, n], $2 = any(tags), tags[$3], case n when $4 then $5 end from t -- 1 | 1 | 1 | 10 | x
select n from t group by n having count(*) > $1 and sum(price) > $2 -- 0 | 1.5
select * from (values ($1, $2::int)) v -- a | 1
select lag(n, $1) over (order by id rows $2 preceding) from t -- 1 | 1
