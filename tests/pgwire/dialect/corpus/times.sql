select day + 1, 1 + day, day - 1, day - date '2020-01-01', day + interval '1 hour', day + time '01:02', day - '2020-01-01' from t
select at - timestamp '2020-01-01', moment - timestamptz '2020-01-01 00:00+00', at + '1 day', moment + interval '1 month', moment - interval '1 day', at - day, time '03:00' - time '01:30', time '23:00' + interval '2 hours' from t
select age(timestamp '2020-03-05 01:00', timestamp '2020-01-31')::text, age(date '2021-01-01', date '2020-02-29')::text, age(at, '2001-04-10')::text from t
select interval '1 day' * 1.5, 2 * interval '1 hour', interval '1 day' / 4, -interval '1 day', interval '1' day, interval '1 day' = interval '24 hours', 'P1DT2H'::interval, interval '5m', interval '1 day' day_alias
select interval '1 year 2 mons 3 days 04:05:06.5'::text, interval '-1 day'::text, interval '-1 month 2 hours'::text, interval '0'::text, interval '36 hours'::text, '1-2'::interval::text, justify_hours('50 hours')::text
select at::text, moment::text, day::text, time '01:02:03.5'::text, at::date, moment::date, moment::timestamp, at::timestamptz, moment::time, day::timestamp, date '2020-01-01'::text from t
select timestamp '2020-01-01 00:00:00.567'::timestamp(1), '2020-01-01 00:00+02'::timestamp, timestamp with time zone '2020-01-01 00:00+02', '20200101'::date, 'epoch'::timestamp, '2020-01-01T00:00:00Z'::timestamptz
select 'nonsense'::date
select '2020-02-30'::date
select date_trunc('week', day), date_trunc('month', at), date_trunc('day', moment), date_trunc('quarter', moment), date_trunc('HOUR', moment), date_trunc('century', at), date_trunc('decade', at), date_trunc('milliseconds', at), date_trunc('day', moment, 'Asia/Tokyo') from t
select date_trunc('fortnight', at) from t
select extract(year from at), extract(dow from at), extract(isodow from day), extract(doy from at), extract(week from at), extract(second from at), extract(milliseconds from at), extract(microseconds from at), extract(quarter from day), extract(century from at) from t
select extract(epoch from at), extract(epoch from moment), extract(epoch from day), extract(hour from moment), extract(timezone from moment), extract('day' from moment), extract(isoyear from day) from t
select extract(epoch from interval '1 year 1 month 1 day 1.5 seconds'), extract(hour from interval '30 hours'), extract(day from interval '40 days'), extract(epoch from time '01:00'), extract(minute from time '01:02')
select extract(hour from day) from t
select date_part('epoch', at), date_part('second', at), date_part('dow', moment), date_part('hour', day) from t
select moment at time zone 'UTC', at at time zone 'Asia/Tokyo', moment at time zone '+02', moment at time zone 'UTC+2', at at time zone '-03:30', moment at time zone 'CET', moment at time zone interval '2 hours', timezone('utc', moment), at at time zone 'UTC' at time zone 'America/New_York' from t
select now() = current_timestamp, current_date = now()::date, localtimestamp = now()::timestamp, 'today'::date = current_date, now() - interval '1 day' < now(), current_timestamp(0) is null
select now(), current_date, localtime, localtimestamp, current_timestamp where false
select to_char(at, 'YYYY-MM-DD HH24:MI:SS.US'), to_char(moment, 'yyyy-mm-dd"T"hh12:mi am OF'), to_char(day, 'Day Dy DAY Month Mon MON'), to_char(at, 'FMDay, FMDDth FMMonth'), to_char(at, 'Q IYYY-IW WW W D ID DDD MS {0}'), to_char(interval '26 hours 3 minutes', 'HH24:MI') from t
select to_timestamp('2020-03-04 05:06:07.000008', 'YYYY-MM-DD HH24:MI:SS.US'), to_date('2020-03-04', 'YYYY-MM-DD'), to_date('04 Mar 2020', 'DD Mon YYYY'), to_date('20200304', 'YYYYMMDD'), to_timestamp('2020/3/4', 'YYYY-MM-DD HH24:MI'), to_timestamp(1600000000.5), to_timestamp('2020-03-04 05:06 +02', 'YYYY-MM-DD HH24:MI TZH'), to_timestamp('2020-03-04T05:06:07.5', 'YYYY-MM-DD"T"HH24:MI:SS.MS')
select to_date('x', 'YYYY')
select make_date(2020, 1, 2), make_time(1, 2, 3.5), make_timestamp(2020, 1, 2, 3, 4, 5), make_timestamptz(2020, 1, 2, 3, 4, 5), make_interval(days => 2, secs => 1.5), date(at), isfinite(at) from t
select date_bin('15 minutes', at, timestamp '2001-01-01'), date_bin('1 day', moment, '2030-01-01 03:00+00'), (day, day + 5) overlaps (date '2020-03-10', date '2020-03-20') from t
select floor(extract(epoch from moment)/60)*60 as "time", avg(ratio) from t where moment between '2019-01-01T00:00:00Z' and '2025-01-01T00:00:00.123Z' group by 1 order by 1
select date_trunc('hour', at) + interval '5 minutes' * floor(extract(minute from at) / 5) as grain, count(*) from t where at >= to_timestamp('2020-01-01 00:00:00.000000', 'YYYY-MM-DD HH24:MI:SS.US') group by date_trunc('hour', at) + interval '5 minutes' * floor(extract(minute from at) / 5) order by count(*) desc, 1
select cast(date_trunc('week', cast(at as timestamp) + interval '1 day') as date) + interval '-1 day', cast(extract(dow from at) as integer) + 1, (n || ' days')::interval from t
select * from generate_series(date '2020-03-07', date '2020-03-09', interval '1 day')
select generate_series(timestamp '2020-01-31', '2020-04-01', '1 month')
select day < at, at < moment, day = '2020-03-08', coalesce(day, at), greatest(at, moment), moment > day from t
select moment + interval '1 day', moment + interval '24 hours', moment - '1 month'::interval, date_trunc('week', moment), moment::date + 1, age(moment, '2020-01-01')::text from t
select timestamptz '2020-11-01 01:30', timestamp '2020-03-08 02:30'::timestamptz, timestamp '2020-11-01 01:30' at time zone 'America/New_York', 'infinity'::timestamp > now(), 'infinity'::date::text
select (interval '1 month' / 7)::text, (interval '1 day 1 hour' * 2.5)::text, (timestamp '2020-01-01' - timestamp '2020-01-03 01:00')::text, interval '1 month' > interval '29 days', extract(year from interval '25 months'), extract(month from interval '25 months'), date_trunc('day', interval '1 day 25 hours')::text, extract(second from interval '90.5 seconds')
select date_trunc('day', day), date_trunc('year', at)::date, extract(decade from day), extract(epoch from at - day), to_char(day, 'YYYY') || '-Q' || to_char(day, 'Q') from t
select '2020-03-04'::text::date, '2020-03-04 05:06'::text::timestamptz, '1 day'::text::interval, ' 5 '::text::int, '1e3'::text::float8, '\x61'::text::bytea, 't'::text::bool, '2020-01-01 23:00-05'::text::timestamp
select to_timestamp(0)::text, to_date('2020', 'YYYY'), to_date('2020-02', 'YYYY-MM'), to_timestamp('03:04 PM 2020-01-02', 'HH12:MI AM YYYY-MM-DD'), to_date('5 january 2020', 'DD month YYYY'), to_date('01/02/20', 'MM/DD/YY'), to_date('2020-01-02 10:00:00', 'YYYY-MM-DD')
select interval '1 day' + day, at - interval '1' month, day - 1.0::int, time '10:00' - interval '1 hour', extract(epoch from now() - now()) from t
