select 1, 2147483648, 1.50, 1e3, -2147483648, 99999999999999999999, .5, 'a', null, true
select 7/2, -7/2, 7%3, -7%3, 7/2::int8, 7::int2/2::int2, 7/2.0, 7::float8/2, 7.5%2, 7::real/2, 7::real/2::real
select 1/0
select 1%0
select 1.0/0
select 1::float8/0
select n/0 from t
select 1/3.0, 10/3.0, 100000/3.0, 2/3.00, -22/7.0, 1/7000.0, 123456789012.12/7, 0/5.0, 1.5/0.025, 1e10/3
select price/3, price/n, n/price, price*price, price+n, price-0.001, price%2, -price from t
select (1/3.0)*3, (10/4.0)*(10/4.0), (10/4.0)/(1/2.0), 100.0*3/7, 9999999999999999.99*1000
select 2147483647+1
select 32767::int2+1, 1::int2+1::int2, 2147483647::int8+1, small*1000 from t
select 32767::int2+1::int2
select 9223372036854775807+1
select abs(-2147483648)
select 2.5::int, 3.5::int, -2.5::int, 2.5::float8::int, 3.5::float8::int, 1.005::numeric(5,2), '1.005'::numeric(5,2)
select '2.5'::int
select (n || '.5')::int from t
select 100000::int2
select 1000::numeric(3,1)
select 1.23456::numeric, '1.23456789'::numeric, 5::numeric, 0.1::float8::numeric, 1234567.1::float8::numeric, 0.1::real::numeric
select 1.5::float, 1.5::float(10), 1.5::real, 1.5::double precision, 1::decimal, (n::text)::numeric from t
select 2^3, 2^0.5::float8, -2^2, 2^3^2, 1.5^2, 5#3, 5&3, 5|3, ~5, 1<<31, -1<<1, -8>>1, 1::int8<<40, |/16, @ -3, 1+2<<3
select round(2.5), round(2.5::float8), round(3.5::float8), round(1.255, 2), round(1234.5, -2), round(5), round(5, 2), round(9.99, 1)
select trunc(1.99), trunc(-1.99::float8), trunc(1.299, 2), ceil(1.2), ceiling(-1.2), floor(-1.2), floor(5), ceil(9.5), sign(-2.5), sign(3)
select round(price, small), round(price / 3, 2), round(ratio::numeric, 1) from t
select round(1.5::float8, 1)
select log(100), log(100.0), log(2, 8), ln(1), exp(0), sqrt(16), sqrt(2.25), power(2, 10), cbrt(27), mod(7, 3), mod(-7.5, 2), div(7, 2), pi()
select ln(0)
select sqrt(-1)
select power(-8, 0.5::float8)
select exp(1000::float8)
select gcd(12, 18), lcm(4, 6), factorial(5), width_bucket(5.35, 0, 10, 5), width_bucket(11, 0, 10, 5), degrees(pi()), abs(-1.5)
select greatest(1, null, 3), least(1.5, 2), greatest(null::int, null), coalesce(null, 1, 2.5), nullif(1, 1), nullif(1, 2.5), num_nulls(1, null)
select 0.1::real = 0.1, 0.5::real = 0.5, 1 = 1.0, 1 < '2', 'NaN'::float8 > 1e300, 'Infinity'::float8 + 1, '-inf'::real
select 1e15::float8::text, 1e14::float8::text, 1e-5::float8::text, 1.5::float8::text, 1234567::real::text, 'nan'::float8::text, '-inf'::float8::text, (-1.25e15)::float8::text, 1e100::float8::text
select 0.5::text, (-0.5)::text, 1.50::text, price::text, true::text, 1::bool, true::int, 'on'::bool, 'of'::text::bool from t
select case when n > 15 then sum(big) else 0.125 end from t group by n
select 1 + 'a'
select 1 + true
select 1 = 'a'::text
select 1.5::float8 % 2
select to_char(1234.5, '9,999.99'), to_char(-5, '999'), to_char(5, '000'), to_char(0.5, '9.99'), to_char(0.5, '0.99'), to_char(12345, '999'), to_char(0, '999')
select to_char(1234.5, 'FM999,999.00'), to_char(1.5, 'FM9.99'), to_char(7, 'FM00'), to_char(12.5, '990.0%'), to_char(5, 'S99'), to_char(5.5, 'FM$999.00'), to_char(12, '9,999')
select sum(big) / 100, sum(big) * 1.5, avg(big) / 20, big::numeric * big, big / 50.5 from t group by big
select 1 / 3::numeric * 100, 5 / 2.000000001, 1.0 / 3 + 1.0 / 6, 1000000 / 7.0 / 3, round(100.0 * 1 / 3, 2), (1 / 3.0)::float8, (2 / 3.0)::int
select '12.5'::text::numeric / '0.5'::text::numeric, '1.5'::text::numeric * '1234567.25'::text::numeric, 10 % '3'::text::numeric
select price::float8, price::int, ratio::int, ratio::real, n::text, big::numeric(25,2), flag::text, flag::int from t
select 0.1::float8 + 0.2, 5::int2 / 2, -5 % 2, (-2147483648) / -1::int8, 1e-3, 1E+2, 5 * -1, 2 ^ -1, 10 ^ 20
select sum(ratio::real), avg(ratio::real), min(flag::int), max(name collate "C"), array_agg(tags[1] order by id) from t
select 'x'::text::int
select '99999999999'::text::int
select 1e10::float8::int
select trunc(ratio), round(ratio), ceil(ratio), abs(price), sign(price), sqrt(abs(ratio)), floor(n / 3), power(n, 2), n::float8 / 3 from t
