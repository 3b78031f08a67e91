select DATE_TRUNC('DAY', moment) as moment, SUM(price) as "SUM(price)" from t where moment >= TO_TIMESTAMP('2020-03-08 00:00:00.000000', 'YYYY-MM-DD HH24:MI:SS.US') and moment < TO_TIMESTAMP('2021-07-01 00:00:00.000001', 'YYYY-MM-DD HH24:MI:SS.US') group by DATE_TRUNC('DAY', moment) order by "SUM(price)" desc limit 100
select DATE_TRUNC('WEEK', day) as day, COUNT(*) as count from t where day >= TO_DATE('2020-01-01', 'YYYY-MM-DD') group by DATE_TRUNC('WEEK', day)
select date_trunc('minute', at) + interval '5 seconds' * floor(extract(second from at) / 5), date_trunc('hour', moment) + interval '15 minutes' * floor(extract(minute from moment) / 15) from t
select date_trunc('year', (timestamp 'epoch' + n * interval '1 second')), (timestamp 'epoch' + (n / 1000) * interval '1 second') from t
select name as name, count(distinct n) as "n" from t join (select name as name__, max(price) as best from t where name ilike '%n%' and id not in (2, 3) group by name order by best desc limit 2) as top on name = name__ group by name
select distinct code as choices from (select * from t) as virtual limit 1000
