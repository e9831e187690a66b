-- One table's definition as JSON. A partition's includes what its ancestors and descendants add.
WITH RECURSIVE own AS (
  SELECT *, coalesce(pg_partition_root(oid), oid) AS root FROM pg_class WHERE oid = to_regclass(:table)
), tree AS (
  SELECT oid FROM own
  UNION SELECT relid FROM own, pg_partition_tree(own.oid)
  UNION SELECT relid FROM own, pg_partition_ancestors(own.oid)
), keys AS (
  SELECT * FROM pg_constraint WHERE contype = 'f' AND conparentid = 0
    AND (conrelid IN (TABLE tree) OR confrelid IN (TABLE tree))
), names AS (
  SELECT c.oid, json_build_object('schema', nspname, 'table', relname) AS name, (
    SELECT CASE nspname WHEN 'public' THEN '' ELSE nspname || '.' END || relname
    FROM pg_class r JOIN pg_namespace n ON n.oid = r.relnamespace WHERE r.oid = coalesce(pg_partition_root(c.oid), c.oid)
  ) AS label
  FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
  WHERE c.oid = ANY (ARRAY(SELECT oid FROM own UNION SELECT conrelid FROM keys UNION SELECT confrelid FROM keys))
), domains AS (
  SELECT attrelid, attnum, atttypid AS type, atttypmod AS modifier FROM pg_attribute
  WHERE attrelid = ANY (ARRAY(SELECT oid FROM own UNION SELECT confrelid FROM keys)) AND attnum > 0 AND NOT attisdropped
  UNION ALL
  SELECT attrelid, attnum, typbasetype, typtypmod FROM domains JOIN pg_type t ON t.oid = type AND typtype = 'd'
), columns AS (
  SELECT a.attrelid, a.attnum, json_build_object(
    'name', attname, 'id', a.attnum, 'type_name', t.typname, 'type_schema', nullif(n.nspname, 'pg_catalog'),
    'declared', CASE WHEN modifier >= 0 THEN format_type(t.oid, modifier) END,
    'collation', CASE WHEN attcollation NOT IN (0, 100) THEN attcollation::regcollation::text END,
    'hashable', coalesce(e.typtype, t.typtype) IN ('e', 'r', 'm', 'c') OR t.typname IN ('varchar', 'cidr', '_varchar') OR EXISTS (
      SELECT FROM pg_opclass WHERE opcintype = coalesce(e.oid, t.oid) AND opcdefault
        AND opcmethod = (SELECT oid FROM pg_am WHERE amname = 'hash')),
    'sendable', coalesce(e.typreceive, t.typreceive)::oid <> 0 AND e.typtype IS DISTINCT FROM 'm' AND NOT EXISTS (
      SELECT FROM pg_attribute JOIN pg_type f ON f.oid = atttypid
      WHERE attrelid = coalesce(e.typrelid, t.typrelid) AND f.typtype = 'm'),
    'range', (SELECT ARRAY[nspname, typname] FROM pg_range JOIN pg_type r ON r.oid = rngtypid
      JOIN pg_namespace s ON s.oid = r.typnamespace WHERE rngmultitypid = t.oid),
    'not_null', attnotnull, 'generated', attgenerated <> '', 'identity', attidentity = 'a',
    'default', coalesce((SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE adrelid = a.attrelid AND adnum = a.attnum),
      (SELECT pg_get_expr(typdefaultbin, 0) FROM pg_type WHERE oid = a.atttypid))
  ) AS definition
  FROM domains d JOIN pg_attribute a USING (attrelid, attnum)
  JOIN pg_type t ON t.oid = d.type AND t.typtype <> 'd' JOIN pg_namespace n ON n.oid = t.typnamespace
  LEFT JOIN pg_type e ON e.oid = t.typelem AND t.typlen = -1
)
SELECT json_build_object(
  'id', own.oid::int8,
  'version', current_setting('server_version_num')::int,
  'name', (SELECT name FROM names WHERE oid = own.oid),
  'label', (SELECT label FROM names WHERE oid = own.oid),
  'partitioned', relkind = 'p' OR relispartition,
  'odd', CASE
    WHEN relkind IN ('v', 'm') THEN 'a view'
    WHEN relkind NOT IN ('r', 'p') OR EXISTS (SELECT FROM pg_class JOIN tree USING (oid) WHERE relkind = 'f') THEN 'a foreign table, or no table'
    WHEN relpersistence = 't' THEN 'temporary'
    WHEN relkind = 'r' AND EXISTS (SELECT FROM pg_inherits WHERE inhparent = own.oid) THEN 'inherited by other tables'
    WHEN EXISTS (SELECT FROM pg_rewrite WHERE ev_class = own.oid) THEN 'rewritten by rules'
  END,
  'row_security', row_security_active(own.oid) OR (relrowsecurity
    AND NOT (SELECT rolsuper OR rolbypassrls FROM pg_roles WHERE rolname = :role)
    AND (relforcerowsecurity OR NOT pg_has_role(:role, relowner, 'USAGE'))),
  'readable', has_table_privilege(:role, own.oid, 'SELECT'),
  'rights', ARRAY[has_table_privilege(:role, own.oid, 'INSERT'), has_any_column_privilege(:role, own.oid, 'UPDATE'),
    has_table_privilege(:role, own.oid, 'DELETE')],
  'columns', ARRAY(SELECT definition FROM columns WHERE attrelid = own.oid ORDER BY attnum),
  'indexes', ARRAY(
    SELECT json_build_object(
      'unique', indisunique, 'exclusion', indisexclusion, 'deferrable', NOT indimmediate,
      'whole', indisvalid AND indrelid IN (own.oid, own.root),
      'nulls_equal', coalesce((to_json(i) ->> 'indnullsnotdistinct')::bool, false),
      'predicate', pg_get_expr(indpred, indrelid),
      'parts', ARRAY(
        SELECT json_build_object(
          'column', (SELECT attname FROM pg_attribute WHERE attrelid = indrelid AND attnum = indkey[place - 1]),
          'sql', pg_get_indexdef(indexrelid, place, false),
          'collation', CASE WHEN indcollation[place - 1] NOT IN (0, 100) THEN indcollation[place - 1]::regcollation::text END)
        FROM generate_series(1, indnkeyatts) AS place))
    FROM pg_index i WHERE indrelid IN (TABLE tree) AND (indisunique OR indisexclusion)
    ORDER BY indrelid <> own.root, NOT indisprimary, NOT indimmediate, indexrelid),
  'foreign_keys', ARRAY(
    SELECT json_build_object(
      'name', conname, 'valid', convalidated, 'on_delete', confdeltype, 'on_update', confupdtype,
      'outbound', conrelid IN (TABLE tree), 'inbound', confrelid IN (TABLE tree),
      'child', (SELECT name FROM names WHERE oid = conrelid), 'parent', (SELECT name FROM names WHERE oid = confrelid),
      'parent_label', (SELECT label FROM names WHERE oid = confrelid),
      'columns', ARRAY(SELECT attname FROM unnest(conkey) WITH ORDINALITY AS k (attnum, place)
        JOIN pg_attribute USING (attnum) WHERE attrelid = conrelid ORDER BY place),
      'referenced', ARRAY(SELECT definition FROM unnest(confkey) WITH ORDINALITY AS k (attnum, place)
        JOIN columns USING (attnum) WHERE attrelid = confrelid ORDER BY place))
    FROM keys ORDER BY oid),
  'checks', ARRAY(
    SELECT json_build_object('name', conname, 'valid', convalidated, 'sql', pg_get_expr(conbin, conrelid))
    FROM pg_constraint WHERE conrelid = own.oid AND contype = 'c'),
  'triggers', ARRAY(
    SELECT json_build_object(
      'name', tgname, 'bits', tgtype, 'function', proname, 'body', prosrc,
      'language', (SELECT lanname FROM pg_language WHERE oid = prolang),
      'argument', split_part(encode(tgargs, 'escape'), E'\\000', 1))
    FROM pg_trigger JOIN pg_proc p ON p.oid = tgfoid
    WHERE tgrelid IN (TABLE tree) AND NOT tgisinternal AND tgenabled IN ('O', 'A') ORDER BY tgname)
)
FROM own
