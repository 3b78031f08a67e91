select 2147483647 + 1
select -2147483648 / -1
select 32767::int2 + 1::int2
select abs(-2147483648)
select 1 / 0.0
select 1.0::float8 / 0
select 0.0 % 0
select 1e3, 1.5e-3, 5., .5e1, 2^3^2, -2^2, 10 % -3, -7 / 2, 5.5 % 2, |/ 25, @ -5, -2147483648 % -1
select round(1.5::float8, 1)
select 2.5::int, 3.5::float8::int, 2.5::float8::int, (-2.5)::int, round(2.5::float8), round(-2.5), round(1234.567, -2), round(5), round(5, 2), trunc(-1.99, 1), ceil(-0.5), ceil(-0.5::float8), sign(-0.1)
select '1.5'::text::int
select ''::text::numeric
select 1e300::float8::float4
select 99.995::numeric(4,2)
select 0.1::float4::float8, 0.1::float4 = 0.1, 100 / 0.000000003, 1 / 3.0 / 3.0, 1/3.0*3, 22 / 7.0 * 1e15, 12345678.123456 * 98765432.654321 * 1.123456, '1e3'::text::numeric, ' 12 '::text::int
select ln(0)
select sqrt(-1)
select sin('inf')
select min_scale(8.4100), trim_scale(8.4100), gcd(1071, 462), div(9, 4), div(-9.5, 4), mod(9, 4), power(9, 3), power(1.1, 4), log(100), log(2, 64), cbrt(27), factorial(5), width_bucket(5.35, 0.024, 10.06, 5)
select width_bucket(0.3, 0, 1, 10), width_bucket(0.7, 0.1, 1.1, 10), greatest(1, null, 2.5), least('a', 'B'), nullif(1, 1.0), nullif(1.5, 2), true::int, 'yes'::bool, 1.0::text, 1e15::float8::text
select 0.00001::float8::text, 0.5::numeric(3,3)::text, 'x' || 1.50 || true, concat(true, 1.0, null, date '2020-01-01')
select to_char(1234.5, '9,999.99'), to_char(1234.5, 'FM999G999D00'), to_char(0.5, '990.99%'), to_char(5, '000'), to_char(1234.5, '$9,999.00'), to_char(-0.001, '0.99'), to_char(0, '999')
select to_char(12345, 'FM999,999,999'), to_char(null::int, '99'), to_char(12.5::float8, '99')
select length('jose  '::char(6)), 'a'::char(3) || 'b', 'a'::char(3) = 'a ', concat('a'::char(3), 'b'), 'a '::varchar = 'a'::char(3), 'a'::char(3) like 'a', 'a'::char(3) ~ 'a$', 'abc'::varchar(2)
select substring('Thomas' from 2 for 3), substring('Thomas' for 3), substring('Thomas' from '...$'), substr('abc', -1, 3), substr('abc', 0), left('abcde', -2), right('abcde', -2), right('abc', 0)
select lpad('hi', 5, 'xy'), lpad('hello', 2), trim(both 'xy' from 'yxTomxx'), trim(both from 'yxTomxx', 'xyz'), position('' in 'a'), replace('abc', '', 'x'), translate('12345', '143', 'ax')
select initcap('hi THOMAS o''neil a1b'), split_part('a,b', ',', -1), repeat('a', -1), ascii(''), format('%s %L %I', 1, 'a''b', 'A b'), format('%10s|%-10s|%%', 'a', null), concat_ws(',', 1, null, 'a')
select concat_ws(null, 1), md5('a'), to_hex(255), E'a\tb\x41\101\u00e9', $$a'b$$, 'a\b', get_byte('abc', 1), overlay('Txxxxas' placing 'hom' from 2 for 4), string_to_array('a,,b', ',', '')
select string_to_array('abc', null), 'a' < 'B', 'a%' like 'a\%', 'a' like 'a' escape '', 'abc' similar to '%(b|d)%', 'abc' not similar to 'a', 'a' like null
select 'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11'::uuid::text
select regexp_replace('foobarbaz', 'b(..)', 'X\1Y', 'g'), regexp_replace('abc', '', '-', 'g'), regexp_replace('abc', 'b', '\n'), regexp_replace('abc', 'b', '\\&'), regexp_replace('abc', 'x*', '-', 'g')
select regexp_match('foobarbequebaz', '(bar)(beque)'), regexp_match('a', '(a)(b)?'), regexp_match('a', 'x'), regexp_split_to_array('the quick  fox', '\s+'), regexp_split_to_array('abc', '')
select regexp_split_to_array('', ','), regexp_substr('a b', '\yb'), regexp_count('a b', '\y'), regexp_like('A', 'a', 'i'), 'é' ~ '\w', 'a b' ~ '[[:<:]]b', 'ab' ~ '(?i)AB', E'a\nb' ~ '^b', E'a\n' ~ 'a$'
select 'a b' ~ ('\' || 'yb'), 'ab' ~ ('a\' || 'b'), 'a{' ~ 'a{', substring('a@b.com' from '@(.*)$')
select date '2001-09-28' + 7, date '2001-09-28' + time '03:00', date '2020-01-31' + interval '1 month', time '01:00' - interval '2 hours', - interval '23 hours'
select interval '1 day' / 0
select timestamp '2001-09-29 03:00' - timestamp '2001-07-27 12:00', interval '1 day' * 3.5, interval '1 month' * 0.5, interval '1 hour' / 1.5, interval '1 month 1 day' / 7
select interval '1 day' = interval '24 hours', interval '1 mon' > interval '29 days', interval '1 day -1 hour' < interval '23:30', interval '1.5 years', interval '1' day, interval '1-2'
select interval 'P1Y2M3DT4H', interval '1 week ago', interval '5m', '1 day'::text::interval, '5m'::text::interval, '90'::text::interval, '1.5 months'::text::interval, (3 || ' days')::interval
select '1 mon 02:00'::text::interval, (interval '-1 day 2 hours 1.5 s')::text, (interval '100 hours')::text, (interval '0')::text, justify_days(interval '35 days'), justify_hours(interval '27 hours')
select justify_interval(interval '1 mon -1 hour'), justify_hours(interval '1 mon -1 hour')
select age(timestamp '2001-04-10', timestamp '1957-06-13'), age(date '2020-03-01', date '2020-01-31'), age(date '2020-01-31', date '2020-03-01'), age(timestamptz '2020-03-09', timestamptz '2020-03-07 12:00')
select timestamptz '2020-03-07 12:00' + interval '1 day', timestamptz '2020-03-07 12:00' + interval '24 hours', timestamptz '2020-03-07 02:30' + interval '1 day'
select timestamptz '2020-10-31 01:30' + interval '1 day', timestamptz '2020-03-08 12:00' - interval '1 day 10 hours', timestamptz '2020-03-31 12:00' - interval '1 month 1 day'
select timestamp '2020-03-31 12:00' - interval '1 month 1 day', timestamptz '2020-11-01 05:30Z' + interval '1 minute', timestamptz '2020-03-09' - timestamptz '2020-03-08'
select timestamp '2020-11-01 01:30' at time zone 'America/New_York', timestamp '2020-03-08 02:30' at time zone 'America/New_York', timestamp '2020-11-01 01:30'::timestamptz
select date_trunc('hour', timestamptz '2020-11-01 05:30Z'), date_trunc('hour', timestamptz '2020-11-01 06:30Z'), date_trunc('minute', timestamptz '2020-11-01 05:30:10Z')
select date_trunc('day', timestamptz '2020-11-01 16:30Z'), date_trunc('week', date '2021-01-03'), date_trunc('day', timestamptz '2001-02-16 20:38:40+00', 'Australia/Sydney')
select date_trunc('hour', timestamptz '2020-11-01 05:30Z', 'America/New_York'), date_trunc('hour', interval '2 days 3 hours 40 minutes'), date_trunc('month', interval '1 year 40 days')
select date_trunc('decade', timestamp '2015-01-01'), date_trunc('quarter', timestamp '2015-05-05'), date '2020-01-01' at time zone 'UTC', timestamptz '2020-07-01 12:00Z' at time zone 'europe/paris'
select timestamptz '2020-07-01 12:00Z' at time zone 'Nowhere'
select timestamptz '2020-07-01 12:00Z' at time zone '+05:30', timestamptz '2020-07-01 12:00Z' at time zone 'MSK', timestamptz '1500-07-01 12:00Z' at time zone 'UTC', timestamptz '1850-07-01 12:00Z'::text
select timestamptz '2020-07-01 12:00:00.5Z'::text, timestamptz '2020-07-01 02:00Z'::date, timestamptz '2020-07-01 02:00Z'::timetz, '12:00+02'::timetz, time '12:00'::timetz, current_time is null
select current_time::time is null
select extract(week from date '2021-01-03'), extract(isoyear from date '2021-01-03'), extract(dow from timestamp '2021-01-03'), extract(second from time '17:12:28.5')
select extract(milliseconds from interval '28.5 s'), extract(epoch from interval '1 year 5 days 3 hours'), extract(day from interval '40 days 1 minute'), extract(hour from interval '100 hours')
select extract(month from interval '2 years 13 months'), extract(quarter from interval '7 months'), extract(century from date '2000-12-16'), extract(timezone from timestamptz '2020-01-01')
select extract(epoch from time '01:00'), extract('year' from date '2020-01-01'), date_part('epoch', timestamptz '2020-01-01 00:00:00.123456')
select make_date(2013, 2, 30)
select date_bin('15 minutes', timestamp '2020-02-11 15:44:17', timestamp '2001-01-01'), date_bin('1 day', timestamptz '2020-07-11 15:44:17', '2001-01-01'), make_time(8, 15, 23.5), make_interval(days => 10)
select to_timestamp(1284352323.5), date(timestamp '2020-01-01 10:00'), (date '2001-02-16', null::date) overlaps (date '2001-10-30', date '2002-10-30'), '01/02/2020'::date, 'Jan 8, 1999'::date
select '2020-01-02 junk'::text::date
select '20200102'::date, '20200102'::text::date, '1/2/2020'::text::date, '2020-01-02T10:00:00+02:00'::text::timestamp, '2020-01-02T10:00:00Z'::text::timestamptz, '2020-01-02 23:00-05'::text::date
select '2020-01-02 10:00:00.1234567'::text::timestamp, timestamp '2020-01-02 10:00:00.5'::timestamp(0), date 'infinity' > date '2020-01-01'
select to_char(timestamp '2020-03-08 13:05:09', 'Day, DD Mon YYYY HH12:MI:SS AM'), to_char(timestamp '2020-03-08', 'FMMonth FMDDth, YYYY'), to_char(date '2020-03-08', 'IYYY-"W"IW Q')
select to_char(timestamptz '2020-03-08', 'YYYY-MM-DD"T"HH24:MI:SS.MSOF'), to_char(timestamptz '2020-03-08', 'TMMonth'), to_char(timestamp '2020-03-08', 'yyyy-mm-dd hh24:mi')
select to_char(interval '30 hours 5 min', 'HH24:MI:SS'), to_char(interval '3 days 5 min', 'DD HH12'), to_char(time '13:05', 'HH12:MI AM'), to_date('05 Dec 2000', 'DD Mon YYYY')
select to_date('20200105', 'YYYYMMDD'), to_timestamp('2020-01-05 10:00:00.5', 'YYYY-MM-DD HH24:MI:SS.MS'), to_timestamp('2020-01-05 10:00:00.000000', 'YYYY-MM-DD HH24:MI:SS.US')
select to_timestamp('2020-01-05T10:00', 'YYYY-MM-DD"T"HH24:MI'), to_timestamp('2020-01-05 12:30', 'YYYY-MM-DD HH:MI')
select array[1,2] || 3, array[1] || null, array[1.5] || 2, array[1,2] < array[1,null], array[1,null] = array[1,null], array[1,null] && array[null::int], (array[1,2,3])[0], (array[1,2,3])[null]
select (array[1,2,3])[2:], (array[[1,2],[3,4]])[2][1], array_length('{}'::int[], 1), trim_array(array[1,2,3], 1), array_position(array[1,null], null), array_to_string(array[1,null,2], ',', '*')
select array_to_string('{}'::int[], ','), array_to_string(null::int[], ','), array['a b', null, '']::text, '{a,"b c"}'::text::text[], 1 = any(null::int[]), null = any('{}'::int[]), 3 > all(array[1,null])
select array_remove(array[1.5, 2], 2), array_replace(array[1.5], 1.5, 2.25), array[1.5] @> array[1.50], 1.25 = any(array[1.3]), array[date '2020-01-01']::text
select '{"a":{"b":[1,2]}}'::json #> '{a,b,-1}', '[1,2]'::json -> -1, '{"a":null}'::json -> 'a' is null, '{"a":null}'::json ->> 'a', '{"0":1}'::json -> 0, '[1]'::json -> '0', '{"*":1,"b":2}'::json ->> '*'
select ('{"a":"1"}'::jsonb -> 'a')::int
select '{"":1}'::json ->> '', ('{"a":19.99}'::jsonb ->> 'a')::numeric, ('{"a":100.0}'::jsonb ->> 'a'), ('{"a":1.5}'::jsonb -> 'a')::int, ('{"a":2.5}'::jsonb -> 'a')::int, ('{"a":1.5}'::jsonb -> 'a')::numeric
select '{"a":[1,2]}'::jsonb @> '{"a":[1]}', '{"a":{"b":1}}'::jsonb @> '{"b":1}', '[[1]]'::jsonb @> '[1]', '{"a":{"x":{"b":1}}}'::jsonb @> '{"a":{"b":1}}', '{"a":1}'::jsonb ? 'a'
select json_build_object('a', 1.50, 'b', null, 'c', array[1], 'd', now() is null), jsonb_build_object('a', 1, 'a', 2), to_json('a'::text), to_json(null::int), to_json('nan'::float8), to_json(1::float8)::text
select 'nope'::text::json
select jsonb_typeof('1.5'), json_typeof(null), '"a"'::jsonb #>> '{}', jsonb_strip_nulls('{"a":null,"b":[null]}')
select 1 = 'a'
select 1 = true
select '1'::text = 1
select null::int is distinct from null, (1, null) = (1, null), (1, 2) < (1, null), row(1, null) is null, 1 in (2, null), null and false, not null is null, 1 between 2 and null, 1 = '1'
select case null when null then 1 else 2 end, coalesce(null, null), date '2020-01-01' = timestamp '2020-01-01', 'nan'::float8 > 'inf'::float8, 16777217 = 16777216::float4
select '5' * '2'
select 1::serial
select 9007199254740993 = 9007199254740992::float8, - - 1, 1 isnull, true > false, '5' + 1, null + 1, cast(1 as double precision), 1::numeric(5), 'a'::name, 'a'::"text", numeric '1.5', int4 '1', float8(1)
