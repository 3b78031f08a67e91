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
