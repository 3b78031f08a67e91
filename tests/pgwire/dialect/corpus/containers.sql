select array[1, 2], array['a', null], array[1, 2.5], '{1,2}'::int[], '{"a b",NULL,c}'::text[], array[]::int[], array['1']::int[], '{1.5,2.25}'::numeric[], '{t,f}'::bool[], '{1}'::int array, '{}'::text[]
select array[[1, 2], [3, 4]], (array[[1, 2], [3, 4]])[2][1], '{{1},{2}}'::int[], array_length(array[[1, 2]], 2)
select tags[1], tags[0], tags[-1], tags[9], tags[1:1], tags[-1:1], tags[2:], tags[:1], tags[2:1], tags[null] from t
select array_length(tags, 1), cardinality(tags), array_upper(tags, 1), array_lower(tags, 1), tags || 5, 5 || tags, tags || array[6], tags || '{7}', array_append(tags, null), array_cat(tags, null), array_position(tags, 2), array_remove(tags, 1), array_replace(tags, 1, 9), array_positions(tags, 1) from t
select array_to_string(tags, ','), array_to_string(tags, ',', '*'), array_to_string(array[true], name), tags::text, array['a b', '', 'null', 'x"y', null]::text, (tags::text)::int8[] from t
select tags @> array[1], tags <@ '{1,2,3}', tags && array[2], tags = '{1,2}', 1 = any(tags), 9 = any(tags), 9 <> all(tags), 1 < any(tags), 0 < all(tags), null = any(tags) from t
select id from t where n = any('{10,30}') or name = any(array['Bob']) or not (id = any(tags))
select unnest(tags), id from t
select unnest(array[1, 2]), generate_series(1, 3)
select * from unnest(array['a', 'b']) with ordinality
select * from unnest(array[1, 2], array['a']) with ordinality as u(x, y)
select id, tag from t, unnest(tags) tag
select id, u.* from t left join lateral unnest(tags) with ordinality u(tag, place) on true
select * from generate_series(1, 10, 4) with ordinality g
select g, s.x from pg_catalog.generate_series(3, 1, -1) g, generate_series(1, g) s(x)
select * from generate_series(0, 1, 0.25)
select generate_subscripts(array[5, 6], 1), array(select n from t order by id desc), array(select 1 where false)
select * from string_to_array('a,b', ',') s, lower('A')
select '{"a": {"b": [1, "x", null]}}'::json -> 'a' -> 'b' -> 1, '{"a": 1}'::jsonb ->> 'a', '[1, 2]'::json ->> -1, '{"a.b": 1, "$": 2}'::json -> 'a.b', '{"a": [5]}'::jsonb #> '{a,0}', '{"a": ["x"]}'::json #>> '{a,0}', '{"a": null}'::json ->> 'a', '[1]'::json -> '0', coalesce('{"a": 1}'::json -> 'b', '2')
select '{"a": 1, "b": [1, 2]}'::jsonb @> '{"b": [2]}', '{"a": {"b": 1}}'::jsonb @> '{"b": 1}', '{"a": 1}'::jsonb ? 'a', '["a"]'::jsonb ?| array['a', 'b'], '{"a": 1}'::jsonb ?& array['a', 'b'], '{"b":1,"a":2}'::jsonb = '{"a":2, "b":1}', '{"b":"x,y:","a":[1,2]}'::jsonb::text, ('{"a": 5}'::jsonb -> 'a')::int, ('{"a": 5}'::jsonb)['a']
select json_build_object('id', id, 'at', at, 'moment', moment, 'price', price), jsonb_build_array(1, 'a', null, tags), to_json(name), to_jsonb(day), json_typeof('1.5'), jsonb_typeof('[]'), json_array_length('[1, 2]'), json_extract_path_text('{"a": {"b": 1}}', 'a', 'b') from t
select json_agg(n order by id), jsonb_object_agg(id, name), json_agg(n) filter (where false) from t
select row_to_json(r), json_agg(r) over () from (select 1 as a, 'x' as b, timestamp '2020-01-01' as c) r
select * from json_each_text('{"a": 1, "b": "x"}')
select e, value from jsonb_array_elements('[1, {"a": 2}]') e
select jsonb_array_elements_text('["a", 1]'), json_object_keys('{"a": 1}')
select json_array_length('{}')
select '{'::json
select array_agg(name order by name), array_agg(distinct flag), array_length(array_agg(id), 1), (array_agg(id order by id desc))[1], string_agg(distinct code, '' order by code) from t
select array[1, null] = array[1, null], array[1, 2] < array[1, 3], array[1] || null::int, null::int[] || 1, 1 = any(null::int[]), 1 = all('{}'::int[]), array['a'] || 'b'::text, 'b' = any(array[name, 'b']), 1.5 = any(array[1, 2]) from t
select id, generate_series(1, small) from t
select x, count(*) from (select unnest(tags) x from t) s group by x
select json_agg(u order by t.id) from t left join u using (id)
select '{"a": 1.5, "b": true}'::json ->> 'a', '{"a": 1.5}'::jsonb ->> 'a', '{"a": "x\ny"}'::json ->> 'a', '{"a\"b": 1}'::json ->> 'a"b', '{"*": 1, "b": 2}'::json ->> '*', '"a"'::jsonb #>> '{}', '{"a": 12345678901234567890123}'::json ->> 'a', '{"a": 1}'::json ->> null
