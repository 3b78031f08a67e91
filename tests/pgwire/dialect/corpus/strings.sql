select 'a' || 1, 1 || 'a', 'a' || null, 'a' || true, 'a' || 1.50, 'x' || 1.0::float8, 'a' || 1 + 2, name || day from t
select concat('a', null, 1, true, 1.0::float8), concat_ws(',', 'a', null, 2), concat_ws(null, 'a'), concat(array[1,2])
select substring('hello', -1, 3), substring('hello', 0, 3), substring('hello' from 2), substring('hello' from 2 for 2), substring('hello' for 2), substr('hello', -2), substr('héllo', 2, 0), substr('hello', 9), substr('hello', null)
select substring('hello', 1, -1)
select substring('foobar' from 'o.b'), substring('foobar' from 'o(.)b'), substring('foobar', 'x')
select left('abc', -1), right('abc', -1), left('abc', 5), right('abc', 0), repeat('ab', -1), reverse('abc'), length('héé'), octet_length('é'), bit_length('a')
select split_part('a,b', ',', -1), split_part('a,b', '', 1), split_part('a,b', ',', 3), split_part(null, ',', 1)
select split_part('a', ',', 0)
select trim('  a  '), trim(both 'x' from 'xax'), trim(leading from ' a '), trim(trailing 'x' from 'xax'), btrim('xyaxy', 'yx'), ltrim(e'\ta'), trim(e'\u00a0a'), trim('xax', 'x')
select lpad('abc', 2), lpad('a', 4, 'xy'), lpad('a', 3, ''), rpad('a', 3), lpad('a', -1), lpad('a', null)
select 'abcdef'::varchar(3), 'ab'::char(4), 'ab'::char(4) || 'x', length('ab'::char(4)), 'ab'::char(4) = 'ab', 'abc'::char, 'abc'::"char", 'a'::name, 12345::varchar(2), 'ab'::char(4)::text
select position('b' in 'abc'), strpos('abc', 'z'), strpos('abc', ''), overlay('abcdef' placing 'X' from 2 for 3), replace('aaa', 'a', 'b'), replace('a', '', 'x'), translate('abc', 'ab', 'x'), initcap('hello wORLD-x 1a'), ascii('a'), chr(65), md5('a'), to_hex(255), to_hex(-1)
select 'abc' ~ 'b', 'abc' !~ 'b', 'abc' ~* 'B', 'abc' !~* 'B', e'a\nb' ~ 'a.b', 'a b' ~ '\yb', 'abc' operator(pg_catalog.~) '^a' collate pg_catalog.default, 'a' || 'b' ~ 'ab'
select 'a_b' like 'a\_b', 'axb' like 'a\_b', 'a\b' like 'a\\b', 'a%' like 'a!%' escape '!', 'a\b' like 'a\b' escape '', 'AB' ilike 'a%', 'a' not like 'b', 'a' ~~ 'a', 'a' !~~* 'A', 'ab' ^@ 'a'
select 'ab' like any (array['x%', 'a%']), 'ab' like all (array['x%', 'a%']), 'ab' not like all (array['x%', 'a%']), 'ab' not ilike any (array['x%', 'A%'])
select 'abc' similar to 'a%', 'abc' similar to 'a', 'abc' similar to '_(b|d)_', 'a.c' similar to 'a.c', 'abc' similar to 'a.c', 'abc' not similar to '[a-c]+', 'a%' similar to 'a#%' escape '#'
select regexp_replace('aaa', 'a', 'b'), regexp_replace('aAa', 'a', 'b', 'gi'), regexp_replace('ab', '(a)(b)', '\2\1\&'), regexp_match('ab', '(a)(x)?'), regexp_match('ab', 'x'), regexp_match('ab', 'b')
select regexp_matches('a1b2', '([a-z])(\d)', 'g')
select regexp_split_to_array('a  b', '\s+'), regexp_like('A', 'a', 'i'), regexp_count('aba', 'a'), regexp_substr('a12', '\d+')
select regexp_split_to_table('a,b', ',')
select string_to_array('a,b', ','), string_to_array('', ','), string_to_array('ab', null), string_to_array('ab', ''), string_to_array('a,x', ',', 'x'), string_to_array(null, ',')
select e'a\nb\\c\'d', $$it's$$, $x$a$$b$x$, 'a''b', 'a\b', e'\x41\101', '{0}', '$1', '--', '*', 'not', "name" from t
select '\x01ff'::bytea, 'ab\001'::bytea, '\x01ff'::bytea::text, length('\x01ff'::bytea), '\x01'::bytea || '\x02', encode('ab', 'hex'), encode('ab', 'base64'), decode('6162', 'hex'), convert_from('\x6162', 'UTF8'), substr('\x010203'::bytea, 2, 1), sha256('a')
select format('%s %I %L', 1, 'a b', 'c'), quote_ident('a'), upper(code), lower(code), code || 'x', code = 'ab' from t
select 'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11'::uuid, 'a' < 'B', 'a' collate "C" < 'b', text 'a', pg_catalog.lower('A'), 1::pg_catalog.int8
select lower(1)
select no_such_function(1)
select 1::no_such_type
select left('héllo', 2), reverse('é̃a'), length('é̃'), substr('é̃a', 2), lpad('é', 3, 'ü'), position('a' in 'éa'), upper('straße') is null, 'a' like '_', 'é' like '_'
select 'a%' like 'a\%', name like '%\_%', name ilike 'ann', name not ilike '%O%', name ~ '^[[:upper:]]', name ~ '\w{3}', name similar to '%(n|b)' from t
select concat_ws('-', day, at, price, flag, tags), name || '-' || n || '-' || flag, 'a' || moment, format('%s|%5s|%L|%L', flag, n, name, 'a\''') from t
select 'abc'::varchar(2) || 'x', 'a'::char(3) = 'a  ', 'a '::text = 'a'::char(3), octet_length('a'::char(3)), 'a'::char(3) like 'a', concat('a'::char(3), 'x')
