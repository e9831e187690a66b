-- The code that some names may run, as its name, language and text. The text of a thing that only leads to
-- functions is a call of each. What is not volatile can't write by itself, so an extension's is taken at its word.
WITH leads (name, function) AS (
  SELECT oprname::text, oprcode::oid FROM pg_operator WHERE oprname = ANY (:operators) AND oid >= 16384
  UNION ALL SELECT '::', castfunc FROM pg_cast WHERE oid >= 16384 AND (castcontext <> 'e' OR :casts)
  UNION ALL SELECT proname, unnest(ARRAY[aggtransfn, aggfinalfn, aggmtransfn, aggminvtransfn, aggmfinalfn])::oid
    FROM pg_proc JOIN pg_aggregate ON aggfnoid = oid WHERE proname = ANY (:names) AND oid >= 16384
  UNION ALL SELECT NULL, oid FROM pg_proc WHERE proname = ANY (:names)
    AND (oid >= 16384 OR proname ~ '^(lo_(creat|put|unlink|import|from|trunc)|lowrite|(query|cursor)_to_xml)')
  UNION ALL SELECT NULL, oid FROM pg_proc WHERE proname = ANY (:attributes) AND oid >= 16384
    AND pronargs - pronargdefaults <= 1 AND (SELECT typtype IN ('c', 'd', 'p') FROM pg_type WHERE oid = proargtypes[0])
)
SELECT coalesce(leads.name, proname), CASE WHEN leads.name IS NULL THEN lanname ELSE 'sql' END,
  CASE WHEN leads.name IS NULL THEN concat_ws(E';\n', pg_get_expr(proargdefaults, 0), oidvectortypes(proargtypes),
    format_type(prorettype, NULL), coalesce(pg_get_function_sqlbody(p.oid), prosrc)) ELSE format('%I()', proname) END
FROM leads JOIN pg_proc p ON p.oid = function JOIN pg_language l ON l.oid = prolang
WHERE (p.oid >= 16384 OR leads.name IS NULL) AND (provolatile = 'v' OR lanname IN ('sql', 'plpgsql')) AND NOT EXISTS (
  SELECT FROM pg_depend JOIN pg_extension e ON e.oid = refobjid
  WHERE classid = 'pg_proc'::regclass AND objid = p.oid AND deptype = 'e' AND (provolatile <> 'v'
    OR extname IN ('uuid-ossp', 'pgcrypto', 'pg_trgm', 'pg_uuidv7', 'pg_stat_statements', 'tablefunc')))
UNION ALL SELECT relname, 'sql', pg_get_viewdef(oid) FROM pg_class
  WHERE relname = ANY (:names) AND relkind = 'v' AND oid >= 16384
UNION ALL SELECT 'policy ' || polname, 'sql', pg_get_expr(polqual, polrelid) FROM pg_class c JOIN pg_policy ON polrelid = c.oid
  WHERE relname = ANY (:names) AND relrowsecurity AND row_security_active(c.oid)
UNION ALL SELECT 'type ' || typname, 'sql', concat_ws(';', format_type(nullif(typbasetype, 0), NULL),
    (SELECT string_agg(pg_get_expr(conbin, 0), ';') FROM pg_constraint WHERE contypid = t.oid),
    (SELECT string_agg(format_type(atttypid, NULL), ';') FROM pg_attribute WHERE attrelid = typrelid AND NOT attisdropped))
  FROM pg_type t WHERE typname = ANY (:types) AND oid >= 16384
    AND (typtype = 'd' OR (SELECT relkind FROM pg_class WHERE oid = typrelid) = 'c')
