-- One table's definition as JSON. A partition's includes what its ancestors and descendants add.
WITH RECURSIVE own AS (
  SELECT *, coalesce(pg_partition_root(oid), oid) AS root FROM pg_class WHERE oid = to_regclass(:table)
), tree AS (
  SELECT oid FROM own
  UNION SELECT relid FROM own, pg_partition_tree(own.oid)
  UNION SELECT relid FROM own, pg_partition_ancestors(own.oid)
), enforced AS (
  SELECT * FROM pg_constraint c WHERE (conrelid IN (TABLE tree) OR confrelid IN (TABLE tree))
    AND (convalidated OR coalesce((to_json(c) ->> 'conenforced')::bool, true))
), keys AS (
  SELECT * FROM enforced WHERE contype = 'f' AND conparentid = 0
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
), nested (root, type, path) AS (
  -- Each type within a column's or an index's, with the expressions that lead to its values.
  SELECT atttypid, atttypid, '{}'::text[] COLLATE "C" FROM pg_attribute WHERE attnum > 0 AND attrelid = ANY (ARRAY(
    SELECT oid FROM own UNION SELECT confrelid FROM keys UNION SELECT indexrelid FROM pg_index WHERE indrelid IN (TABLE tree)))
  UNION
  SELECT root, part.type, array_remove(path || part.step, NULL) FROM nested JOIN pg_type t ON t.oid = nested.type, LATERAL (
    SELECT typbasetype, NULL::text WHERE typtype = 'd'
    UNION ALL SELECT typelem, 'unnest(value)' WHERE typtype = 'b' AND typlen = -1 AND typelem <> 0
    UNION ALL SELECT atttypid, format('(value).%I', attname) FROM pg_attribute
      WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped
    UNION ALL SELECT rngsubtype, 'unnest(ARRAY[lower(value), upper(value)])' FROM pg_range WHERE rngtypid = t.oid
    UNION ALL SELECT rngtypid, 'unnest(value)' FROM pg_range WHERE rngmultitypid = t.oid
  ) AS part (type, step)
), unhashable AS (
  SELECT root FROM nested JOIN pg_type t ON t.oid = nested.type
  WHERE typtype = 'b' AND (typlen <> -1 OR typelem = 0) AND typname NOT IN ('varchar', 'cidr') AND NOT EXISTS (
    SELECT FROM pg_opclass JOIN pg_amproc ON amprocfamily = opcfamily AND amproclefttype = opcintype AND amprocnum = 2
    WHERE opcintype = t.oid AND opcdefault AND opcmethod = (SELECT oid FROM pg_am WHERE amname = 'hash'))
), columns AS (
  SELECT a.attrelid, a.attnum, json_build_object(
    'name', attname, 'id', a.attnum, 'type_name', t.typname, 'type_schema', nullif(n.nspname, 'pg_catalog'),
    'declared', CASE WHEN modifier >= 0 THEN format_type(t.oid, modifier) END,
    'collation', CASE WHEN attcollation NOT IN (0, 100) THEN attcollation::regcollation::text END,
    'equality', (SELECT format('OPERATOR(%s.=)', oprnamespace::regnamespace) FROM pg_operator WHERE n.nspname <> 'pg_catalog'
      AND oprname = '=' AND oprleft = t.oid AND oprright = t.oid AND oprnamespace = n.oid AND t.typtype = 'b'),
    'hashable', a.atttypid NOT IN (TABLE unhashable),
    'sendable', NOT EXISTS (SELECT FROM nested JOIN pg_type n ON n.oid = nested.type
      WHERE nested.root = a.atttypid AND (n.typreceive::oid = 0 OR (n.typtype = 'm' AND path <> '{}'))),
    'checks', ARRAY(
      SELECT json_build_object('name', conname, 'sql', pg_get_expr(conbin, 0), 'path', path,
        'lapse', CASE WHEN NOT convalidated THEN 'it breaks the NOT VALID constraint ' || conname END)
      FROM nested JOIN pg_constraint ON contypid = nested.type AND contype = 'c' WHERE nested.root = a.atttypid
      UNION ALL SELECT json_build_object('name', '', 'sql', 'numnode(value) > 0', 'path', path,
        'lapse', 'it nests an empty tsquery, which the server can''t read back')
      FROM nested WHERE nested.root = a.atttypid AND nested.type = 'tsquery'::regtype AND path <> '{}'
      UNION ALL SELECT json_build_object('name', '', 'sql', 'cardinality(value) > 0', 'path', path,
        'lapse', 'it holds an empty vector, which the server can''t read back')
      FROM nested WHERE nested.root = a.atttypid AND nested.type IN ('int2vector'::regtype, 'oidvector'::regtype)),
    'range', (SELECT ARRAY[nspname, typname] FROM pg_range JOIN pg_type r ON r.oid = rngtypid
      JOIN pg_namespace s ON s.oid = r.typnamespace WHERE rngmultitypid = t.oid),
    'not_null', attnotnull AND NOT EXISTS (
      SELECT FROM enforced WHERE conrelid = a.attrelid AND contype = 'n' AND NOT convalidated AND conkey[1] = a.attnum),
    'generated', attgenerated <> '', 'identity', attidentity = 'a',
    'default', coalesce((SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE adrelid = a.attrelid AND adnum = a.attnum),
      (SELECT pg_get_expr(typdefaultbin, 0) FROM pg_type WHERE oid = a.atttypid))
  ) AS definition
  FROM domains d JOIN pg_attribute a USING (attrelid, attnum)
  JOIN pg_type t ON t.oid = d.type AND t.typtype <> 'd' JOIN pg_namespace n ON n.oid = t.typnamespace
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
          'operator', (SELECT format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname) FROM pg_constraint
            JOIN pg_operator o ON o.oid = conexclop[place] WHERE conindid = indexrelid),
          'hashable', (SELECT atttypid NOT IN (TABLE unhashable) FROM pg_attribute WHERE attrelid = indexrelid AND attnum = place),
          'collation', CASE WHEN indcollation[place - 1] NOT IN (0, 100) THEN indcollation[place - 1]::regcollation::text END)
        FROM generate_series(1, indnkeyatts) AS place))
    FROM pg_index i WHERE indrelid IN (TABLE tree) AND (indisunique OR indisexclusion)
    ORDER BY indrelid <> own.root, NOT indimmediate, NOT indisprimary, indexrelid),
  'foreign_keys', ARRAY(
    SELECT json_build_object(
      'name', conname, 'valid', convalidated, 'on_delete', confdeltype, 'on_update', confupdtype,
      'deferrable', condeferrable,
      'outbound', conrelid IN (TABLE tree), 'inbound', confrelid IN (TABLE tree),
      'child', (SELECT name FROM names WHERE oid = conrelid), 'parent', (SELECT name FROM names WHERE oid = confrelid),
      'parent_label', (SELECT label FROM names WHERE oid = confrelid),
      'columns', ARRAY(SELECT attname FROM unnest(conkey) WITH ORDINALITY AS k (attnum, place)
        JOIN pg_attribute USING (attnum) WHERE attrelid = conrelid ORDER BY place),
      'referenced', ARRAY(SELECT definition FROM unnest(confkey) WITH ORDINALITY AS k (attnum, place)
        JOIN columns USING (attnum) WHERE attrelid = confrelid ORDER BY place))
    FROM keys ORDER BY oid),
  'checks', ARRAY(
    SELECT json_build_object('name', conname,
      'sql', coalesce(pg_get_expr(conbin, conrelid),
        (SELECT format('num_nulls(%I) = 0', attname) FROM pg_attribute WHERE attrelid = conrelid AND attnum = conkey[1])),
      'lapse', CASE WHEN NOT convalidated THEN 'it breaks the NOT VALID constraint ' || conname END,
      'partition', CASE WHEN conrelid <> own.oid AND (SELECT relkind FROM pg_class WHERE oid = conrelid) = 'r' THEN conrelid::int8 END)
    FROM enforced WHERE conrelid IN (TABLE tree) AND (conrelid = own.oid OR coninhcount = 0)
      AND (contype = 'c' OR (contype = 'n' AND NOT convalidated))),
  'expressions', ARRAY(
    SELECT concat_ws(', ', pg_get_expr(indexprs, indrelid), pg_get_expr(indpred, indrelid)) FROM pg_index
    WHERE indrelid IN (TABLE tree) AND (indexprs IS NOT NULL OR indpred IS NOT NULL)
    UNION SELECT pg_get_expr(partexprs, partrelid) FROM pg_partitioned_table
    WHERE partrelid IN (TABLE tree) AND partexprs IS NOT NULL),
  'triggers', ARRAY(
    SELECT json_build_object(
      'name', tgname, 'bits', tgtype, 'function_id', tgfoid::int8, 'function', proname, 'body', prosrc,
      'language', (SELECT lanname FROM pg_language WHERE oid = prolang),
      'when', coalesce(substring(pg_get_triggerdef(g.oid), ' WHEN ([(].*[)]) EXECUTE FUNCTION '), CASE WHEN tgattr::text <> '' THEN 'true' END),
      'deferrable', tgdeferrable,
      'argument', split_part(encode(tgargs, 'escape'), E'\\000', 1))
    FROM pg_trigger g JOIN pg_proc p ON p.oid = tgfoid
    WHERE tgrelid IN (TABLE tree) AND NOT tgisinternal AND tgenabled IN ('O', 'A') ORDER BY tgname)
)
FROM own
