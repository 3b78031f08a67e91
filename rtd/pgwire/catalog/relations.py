"""The tables and views of the catalog, with the columns that they have in PostgreSQL 16.

Each declaration is a name and then its columns, and runs on over indented lines. A table has the OID that PostgreSQL
fixes for it, and a view has none. A column's type follows a colon, unless it is the most common one of its schema.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from rtd.pgwire.types import BY_OID, NAME, OID, Column, PgType

PG_CATALOG = "pg_catalog"
INFORMATION_SCHEMA = "information_schema"

_PG_CATALOG = """
pg_am=2601 oid amname:name amhandler:regproc amtype:char
pg_attrdef=2604 oid adrelid adnum:int2 adbin:pg_node_tree
pg_attribute=1249 attrelid attname:name atttypid attstattarget:int4 attlen:int2 attnum:int2 attndims:int4
    attcacheoff:int4 atttypmod:int4 attbyval:bool attalign:char attstorage:char attcompression:char attnotnull:bool
    atthasdef:bool atthasmissing:bool attidentity:char attgenerated:char attisdropped:bool attislocal:bool
    attinhcount:int4 attcollation attacl:_aclitem attoptions:_text attfdwoptions:_text attmissingval:_text
pg_auth_members=1261 oid roleid member grantor admin_option:bool inherit_option:bool set_option:bool
pg_available_extensions name:name default_version:text installed_version:text comment:text
pg_cast=2605 oid castsource casttarget castfunc castcontext:char castmethod:char
pg_class=1259 oid relname:name relnamespace reltype reloftype relowner relam relfilenode reltablespace relpages:int4
    reltuples:float4 relallvisible:int4 reltoastrelid relhasindex:bool relisshared:bool relpersistence:char relkind:char
    relnatts:int2 relchecks:int2 relhasrules:bool relhastriggers:bool relhassubclass:bool relrowsecurity:bool
    relforcerowsecurity:bool relispopulated:bool relreplident:char relispartition:bool relrewrite relfrozenxid:xid
    relminmxid:xid relacl:_aclitem reloptions:_text relpartbound:pg_node_tree
pg_collation=3456 oid collname:name collnamespace collowner collprovider:char collisdeterministic:bool collencoding:int4
    collcollate:text collctype:text colliculocale:text collicurules:text collversion:text
pg_constraint=2606 oid conname:name connamespace contype:char condeferrable:bool condeferred:bool convalidated:bool
    conrelid contypid conindid conparentid confrelid confupdtype:char confdeltype:char confmatchtype:char
    conislocal:bool coninhcount:int4 connoinherit:bool conkey:_int2 confkey:_int2 conpfeqop:_oid conppeqop:_oid
    conffeqop:_oid confdelsetcols:_int2 conexclop:_oid conbin:pg_node_tree
pg_database=1262 oid datname:name datdba encoding:int4 datlocprovider:char datistemplate:bool datallowconn:bool
    datconnlimit:int4 datfrozenxid:xid datminmxid:xid dattablespace datcollate:text datctype:text daticulocale:text
    daticurules:text datcollversion:text datacl:_aclitem
pg_db_role_setting=2964 setdatabase setrole setconfig:_text
pg_default_acl=826 oid defaclrole defaclnamespace defaclobjtype:char defaclacl:_aclitem
pg_depend=2608 classid objid objsubid:int4 refclassid refobjid refobjsubid:int4 deptype:char
pg_description=2609 objoid classoid objsubid:int4 description:text
pg_enum=3501 oid enumtypid enumsortorder:float4 enumlabel:name
pg_event_trigger=3466 oid evtname:name evtevent:name evtowner evtfoid evtenabled:char evttags:_text
pg_extension=3079 oid extname:name extowner extnamespace extrelocatable:bool extversion:text extconfig:_oid
    extcondition:_text
pg_foreign_data_wrapper=2328 oid fdwname:name fdwowner fdwhandler fdwvalidator fdwacl:_aclitem fdwoptions:_text
pg_foreign_server=1417 oid srvname:name srvowner srvfdw srvtype:text srvversion:text srvacl:_aclitem srvoptions:_text
pg_foreign_table=3118 ftrelid ftserver ftoptions:_text
pg_index=2610 indexrelid indrelid indnatts:int2 indnkeyatts:int2 indisunique:bool indnullsnotdistinct:bool
    indisprimary:bool indisexclusion:bool indimmediate:bool indisclustered:bool indisvalid:bool indcheckxmin:bool
    indisready:bool indislive:bool indisreplident:bool indkey:int2vector indcollation:oidvector indclass:oidvector
    indoption:int2vector indexprs:pg_node_tree indpred:pg_node_tree
pg_indexes schemaname:name tablename:name indexname:name tablespace:name indexdef:text
pg_inherits=2611 inhrelid inhparent inhseqno:int4 inhdetachpending:bool
pg_language=2612 oid lanname:name lanowner lanispl:bool lanpltrusted:bool lanplcallfoid laninline lanvalidator
    lanacl:_aclitem
pg_locks locktype:text database relation page:int4 tuple:int2 virtualxid:text transactionid:xid classid objid
    objsubid:int2 virtualtransaction:text pid:int4 mode:text granted:bool fastpath:bool waitstart:timestamptz
pg_matviews schemaname:name matviewname:name matviewowner:name tablespace:name hasindexes:bool ispopulated:bool
    definition:text
pg_namespace=2615 oid nspname:name nspowner nspacl:_aclitem
pg_opclass=2616 oid opcmethod opcname:name opcnamespace opcowner opcfamily opcintype opcdefault:bool opckeytype
pg_operator=2617 oid oprname:name oprnamespace oprowner oprkind:char oprcanmerge:bool oprcanhash:bool oprleft oprright
    oprresult oprcom oprnegate oprcode:regproc oprrest:regproc oprjoin:regproc
pg_partitioned_table=3350 partrelid partstrat:char partnatts:int2 partdefid partattrs:int2vector partclass:oidvector
    partcollation:oidvector partexprs:pg_node_tree
pg_policies schemaname:name tablename:name policyname:name permissive:text roles:_name cmd:text qual:text
    with_check:text
pg_policy=3256 oid polname:name polrelid polcmd:char polpermissive:bool polroles:_oid polqual:pg_node_tree
    polwithcheck:pg_node_tree
pg_proc=1255 oid proname:name pronamespace proowner prolang procost:float4 prorows:float4 provariadic prosupport:regproc
    prokind:char prosecdef:bool proleakproof:bool proisstrict:bool proretset:bool provolatile:char proparallel:char
    pronargs:int2 pronargdefaults:int2 prorettype proargtypes:oidvector proallargtypes:_oid proargmodes:_char
    proargnames:_text proargdefaults:pg_node_tree protrftypes:_oid prosrc:text probin:text prosqlbody:pg_node_tree
    proconfig:_text proacl:_aclitem
pg_publication=6104 oid pubname:name pubowner puballtables:bool pubinsert:bool pubupdate:bool pubdelete:bool
    pubtruncate:bool pubviaroot:bool
pg_publication_namespace=6237 oid pnpubid pnnspid
pg_publication_rel=6106 oid prpubid prrelid prqual:pg_node_tree prattrs:int2vector
pg_range=3541 rngtypid rngsubtype rngmultitypid rngcollation rngsubopc rngcanonical:regproc rngsubdiff:regproc
pg_rewrite=2618 oid rulename:name ev_class ev_type:char ev_enabled:char is_instead:bool ev_qual:pg_node_tree
    ev_action:pg_node_tree
pg_roles rolname:name rolsuper:bool rolinherit:bool rolcreaterole:bool rolcreatedb:bool rolcanlogin:bool
    rolreplication:bool rolconnlimit:int4 rolpassword:text rolvaliduntil:timestamptz rolbypassrls:bool rolconfig:_text
    oid
pg_sequence=2224 seqrelid seqtypid seqstart:int8 seqincrement:int8 seqmax:int8 seqmin:int8 seqcache:int8 seqcycle:bool
pg_sequences schemaname:name sequencename:name sequenceowner:name data_type:text start_value:int8 min_value:int8
    max_value:int8 increment_by:int8 cycle:bool cache_size:int8 last_value:int8
pg_settings name:text setting:text unit:text category:text short_desc:text extra_desc:text context:text vartype:text
    source:text min_val:text max_val:text enumvals:_text boot_val:text reset_val:text sourcefile:text sourceline:int4
    pending_restart:bool
pg_shdescription=2396 objoid classoid description:text
pg_stat_activity datid datname:name pid:int4 leader_pid:int4 usesysid usename:name application_name:text
    client_addr:text client_hostname:text client_port:int4 backend_start:timestamptz xact_start:timestamptz
    query_start:timestamptz state_change:timestamptz wait_event_type:text wait_event:text state:text backend_xid:xid
    backend_xmin:xid query_id:int8 query:text backend_type:text
pg_stat_user_tables relid schemaname:name relname:name seq_scan:int8 last_seq_scan:timestamptz seq_tup_read:int8
    idx_scan:int8 last_idx_scan:timestamptz idx_tup_fetch:int8 n_tup_ins:int8 n_tup_upd:int8 n_tup_del:int8
    n_tup_hot_upd:int8 n_tup_newpage_upd:int8 n_live_tup:int8 n_dead_tup:int8 n_mod_since_analyze:int8
    n_ins_since_vacuum:int8 last_vacuum:timestamptz last_autovacuum:timestamptz last_analyze:timestamptz
    last_autoanalyze:timestamptz vacuum_count:int8 autovacuum_count:int8 analyze_count:int8 autoanalyze_count:int8
pg_statistic_ext=3381 oid stxrelid stxname:name stxnamespace stxowner stxstattarget:int4 stxkeys:int2vector
    stxkind:_char stxexprs:pg_node_tree
pg_stats schemaname:name tablename:name attname:name inherited:bool null_frac:float4 avg_width:int4 n_distinct:float4
    most_common_vals:_text most_common_freqs:_float4 histogram_bounds:_text correlation:float4 most_common_elems:_text
    most_common_elem_freqs:_float4 elem_count_histogram:_float4
pg_tables schemaname:name tablename:name tableowner:name tablespace:name hasindexes:bool hasrules:bool hastriggers:bool
    rowsecurity:bool
pg_tablespace=1213 oid spcname:name spcowner spcacl:_aclitem spcoptions:_text
pg_trigger=2620 oid tgrelid tgparentid tgname:name tgfoid tgtype:int2 tgenabled:char tgisinternal:bool tgconstrrelid
    tgconstrindid tgconstraint tgdeferrable:bool tginitdeferred:bool tgnargs:int2 tgattr:int2vector tgargs:bytea
    tgqual:pg_node_tree tgoldtable:name tgnewtable:name
pg_type=1247 oid typname:name typnamespace typowner typlen:int2 typbyval:bool typtype:char typcategory:char
    typispreferred:bool typisdefined:bool typdelim:char typrelid typsubscript:regproc typelem typarray typinput:regproc
    typoutput:regproc typreceive:regproc typsend:regproc typmodin:regproc typmodout:regproc typanalyze:regproc
    typalign:char typstorage:char typnotnull:bool typbasetype typtypmod:int4 typndims:int4 typcollation
    typdefaultbin:pg_node_tree typdefault:text typacl:_aclitem
pg_user usename:name usesysid usecreatedb:bool usesuper:bool userepl:bool usebypassrls:bool passwd:text
    valuntil:timestamptz useconfig:_text
pg_views schemaname:name viewname:name viewowner:name definition:text
"""

_INFORMATION_SCHEMA = """
check_constraints constraint_catalog constraint_schema constraint_name check_clause:varchar
columns table_catalog table_schema table_name column_name ordinal_position:int4 column_default:varchar
    is_nullable:varchar data_type:varchar character_maximum_length:int4 character_octet_length:int4
    numeric_precision:int4 numeric_precision_radix:int4 numeric_scale:int4 datetime_precision:int4 interval_type:varchar
    interval_precision:int4 character_set_catalog character_set_schema character_set_name collation_catalog
    collation_schema collation_name domain_catalog domain_schema domain_name udt_catalog udt_schema udt_name
    scope_catalog scope_schema scope_name maximum_cardinality:int4 dtd_identifier is_self_referencing:varchar
    is_identity:varchar identity_generation:varchar identity_start:varchar identity_increment:varchar
    identity_maximum:varchar identity_minimum:varchar identity_cycle:varchar is_generated:varchar
    generation_expression:varchar is_updatable:varchar
constraint_column_usage table_catalog table_schema table_name column_name constraint_catalog constraint_schema
    constraint_name
key_column_usage constraint_catalog constraint_schema constraint_name table_catalog table_schema table_name column_name
    ordinal_position:int4 position_in_unique_constraint:int4
referential_constraints constraint_catalog constraint_schema constraint_name unique_constraint_catalog
    unique_constraint_schema unique_constraint_name match_option:varchar update_rule:varchar delete_rule:varchar
routines specific_catalog specific_schema specific_name routine_catalog routine_schema routine_name routine_type:varchar
    data_type:varchar type_udt_catalog type_udt_schema type_udt_name routine_body:varchar routine_definition:varchar
    external_name:varchar external_language:varchar is_deterministic:varchar security_type:varchar
schemata catalog_name schema_name schema_owner default_character_set_catalog default_character_set_schema
    default_character_set_name sql_path:varchar
sequences sequence_catalog sequence_schema sequence_name data_type:varchar numeric_precision:int4
    numeric_precision_radix:int4 numeric_scale:int4 start_value:varchar minimum_value:varchar maximum_value:varchar
    increment:varchar cycle_option:varchar
table_constraints constraint_catalog constraint_schema constraint_name table_catalog table_schema table_name
    constraint_type:varchar is_deferrable:varchar initially_deferred:varchar enforced:varchar nulls_distinct:varchar
table_privileges grantor grantee table_catalog table_schema table_name privilege_type:varchar is_grantable:varchar
    with_hierarchy:varchar
tables table_catalog table_schema table_name table_type:varchar self_referencing_column_name
    reference_generation:varchar user_defined_type_catalog user_defined_type_schema user_defined_type_name
    is_insertable_into:varchar is_typed:varchar commit_action:varchar
triggers trigger_catalog trigger_schema trigger_name event_manipulation:varchar event_object_catalog event_object_schema
    event_object_table action_order:int4 action_condition:varchar action_statement:varchar action_orientation:varchar
    action_timing:varchar action_reference_old_table action_reference_new_table action_reference_old_row
    action_reference_new_row created:timestamptz
views table_catalog table_schema table_name view_definition:varchar check_option:varchar is_updatable:varchar
    is_insertable_into:varchar is_trigger_updatable:varchar is_trigger_deletable:varchar
    is_trigger_insertable_into:varchar
"""

_VIEW_OID_MIN = 12000
_TYPES = {kind.name: kind for kind in BY_OID.values()}


@dataclass(frozen=True)
class Relation:
    schema: str
    name: str
    oid: int
    columns: tuple[Column, ...]

    @property
    def is_view(self) -> bool:
        return self.oid >= _VIEW_OID_MIN


def parse_columns(text: str, usual: PgType = OID) -> tuple[Column, ...]:
    parts = (word.partition(":") for word in text.split())
    return tuple(Column(name, _TYPES[kind] if kind else usual) for name, _, kind in parts)


def _declared() -> Iterator[Relation]:
    view_oids = itertools.count(_VIEW_OID_MIN)
    for schema, text, usual in ((PG_CATALOG, _PG_CATALOG, OID), (INFORMATION_SCHEMA, _INFORMATION_SCHEMA, NAME)):
        for name, oid, columns in re.findall(r"^(\w+)=?(\d*)(.*(?:\n .*)*)", text, re.MULTILINE):
            yield Relation(schema, name, int(oid or next(view_oids)), parse_columns(columns, usual))


RELATIONS = {(relation.schema, relation.name): relation for relation in _declared()}
