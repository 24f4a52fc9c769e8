/*
 * Scripting the subscriber's schema: aggregates, operators and casts, for which
 * the server has no pg_get_*def function.
 */

CREATE FUNCTION replicate.script_final_modify(code "char") RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE code WHEN 'r' THEN 'READ_ONLY' WHEN 's' THEN 'SHAREABLE' ELSE 'READ_WRITE' END;

CREATE FUNCTION replicate.script_aggregate(id oid) RETURNS text
LANGUAGE sql STABLE
RETURN (
    SELECT format('CREATE AGGREGATE %s(%s) (%s)', replicate.script_function_name(id),
               coalesce(nullif(pg_get_function_arguments(id), ''), '*'), concat_ws(', ',
               'SFUNC = ' || replicate.script_function_name(a.aggtransfn),
               'STYPE = ' || format_type(a.aggtranstype, -1),
               'SSPACE = ' || nullif(a.aggtransspace, 0),
               'INITCOND = ' || quote_literal(a.agginitval),
               'FINALFUNC = ' || replicate.script_function_name(a.aggfinalfn),
               CASE WHEN a.aggfinalextra THEN 'FINALFUNC_EXTRA' END,
               'FINALFUNC_MODIFY = ' || replicate.script_final_modify(a.aggfinalmodify),
               'COMBINEFUNC = ' || replicate.script_function_name(a.aggcombinefn),
               'SERIALFUNC = ' || replicate.script_function_name(a.aggserialfn),
               'DESERIALFUNC = ' || replicate.script_function_name(a.aggdeserialfn),
               'MSFUNC = ' || replicate.script_function_name(a.aggmtransfn),
               'MINVFUNC = ' || replicate.script_function_name(a.aggminvtransfn),
               'MSTYPE = ' || format_type(nullif(a.aggmtranstype, 0), -1),
               'MSSPACE = ' || nullif(a.aggmtransspace, 0),
               'MINITCOND = ' || quote_literal(a.aggminitval),
               'MFINALFUNC = ' || replicate.script_function_name(a.aggmfinalfn),
               CASE WHEN a.aggmfinalextra THEN 'MFINALFUNC_EXTRA' END,
               'MFINALFUNC_MODIFY = ' || replicate.script_final_modify(a.aggmfinalmodify),
               'SORTOP = ' || replicate.script_operator_name(a.aggsortop),
               CASE WHEN a.aggkind = 'h' THEN 'HYPOTHETICAL' END,
               CASE p.proparallel WHEN 's' THEN 'PARALLEL = SAFE'
                                  WHEN 'r' THEN 'PARALLEL = RESTRICTED' END))
    FROM pg_catalog.pg_aggregate a JOIN pg_catalog.pg_proc p ON p.oid = a.aggfnoid
    WHERE a.aggfnoid = id);

CREATE FUNCTION replicate.script_operator(id oid) RETURNS text
LANGUAGE sql STABLE
RETURN (
    SELECT format('CREATE OPERATOR %s.%s (%s)', oprnamespace::regnamespace, oprname, concat_ws(', ',
               'FUNCTION = ' || replicate.script_function_name(oprcode),
               'LEFTARG = ' || format_type(nullif(oprleft, 0), -1),
               'RIGHTARG = ' || format_type(oprright, -1),
               'COMMUTATOR = ' || replicate.script_operator_name(oprcom),
               'NEGATOR = ' || replicate.script_operator_name(oprnegate),
               'RESTRICT = ' || replicate.script_function_name(oprrest),
               'JOIN = ' || replicate.script_function_name(oprjoin),
               CASE WHEN oprcanhash THEN 'HASHES' END,
               CASE WHEN oprcanmerge THEN 'MERGES' END))
    FROM pg_catalog.pg_operator WHERE oid = id);

CREATE FUNCTION replicate.script_cast(id oid, identity text) RETURNS text
LANGUAGE sql STABLE
RETURN (
    SELECT concat_ws(' ', 'CREATE CAST', identity,
               CASE castmethod WHEN 'b' THEN 'WITHOUT FUNCTION' WHEN 'i' THEN 'WITH INOUT'
                   ELSE 'WITH FUNCTION ' || replicate.script_name('pg_catalog.pg_proc', castfunc)
               END,
               CASE castcontext WHEN 'a' THEN 'AS ASSIGNMENT' WHEN 'i' THEN 'AS IMPLICIT' END)
    FROM pg_catalog.pg_cast WHERE oid = id);
