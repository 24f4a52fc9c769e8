/*
 * owner.c
 *	  Runs statements on the subscriber with no more than an owner's rights.
 *
 * Code escapes SET ROLE by RESET ROLE, and a SECURITY DEFINER function by a deferred trigger or a
 * held cursor.  It cannot escape a security-restricted operation, and ANALYZE is one: it evaluates
 * the predicates of a table's indexes as the table's owner.  So each owner gets a temporary table
 * of one row, the gate, whose predicate runs a job.  Jobs, their arguments and their results pass
 * through cursors, which leaves nothing to vacuum and nothing behind the session.
 *
 * A cursor runs as whoever fetches from it, and the owner's code can put one of its own under any
 * name.  So we fetch only a job's result, and see to it that no such code can run after the job.
 *
 * Even planning a query runs a table's code, since it simplifies index expressions and checks.
 */
#include "postgres.h"

#include "utils/builtins.h"
#include "utils/memutils.h"

#include "apply/owner.h"

#define WORK_FUNCTIONS \
	" CREATE FUNCTION pg_temp.replicate_require(boolean, gate regclass) RETURNS void" \
	" LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$ BEGIN" \
	"  IF $1 IS NOT TRUE OR EXISTS (SELECT FROM pg_cursors WHERE name = 'replicate_job')" \
	"   OR EXISTS (SELECT FROM pg_statistic_ext WHERE stxrelid = gate) THEN" \
	"   RAISE insufficient_privilege USING MESSAGE = format('table %s was tampered with', gate);" \
	"  END IF; END $$;" \
	" CREATE FUNCTION pg_temp.replicate_work() RETURNS boolean LANGUAGE plpgsql AS $$" \
	"  DECLARE jobs refcursor := 'replicate_job'; job text; gate regclass;" \
	"  BEGIN FETCH jobs INTO job, gate; CLOSE jobs; EXECUTE job;" \
	"  PERFORM pg_temp.replicate_require(true, gate); RETURN false; END $$;" \
	" CREATE FUNCTION pg_temp.replicate_enter(boolean) RETURNS boolean IMMUTABLE LANGUAGE plpgsql" \
	"  AS 'BEGIN RETURN pg_temp.replicate_work(); END';" \
	" GRANT EXECUTE ON FUNCTION pg_temp.replicate_require, pg_temp.replicate_work," \
	"  pg_temp.replicate_enter TO PUBLIC;" \
	" CREATE FUNCTION pg_temp.replicate_result() RETURNS SETOF record LANGUAGE plpgsql AS $$" \
	"  BEGIN RETURN QUERY EXECUTE 'FETCH ALL FROM replicate_result';" \
	"  EXECUTE 'CLOSE replicate_result; CLOSE replicate_source'; END $$;"

/* Returns an owner's gate, as we have made it. */
#define GATE_FUNCTION \
	" CREATE TABLE pg_temp.replicate_gates (role oid, relid oid, index oid);" \
	" CREATE FUNCTION pg_temp.replicate_gate(owner regrole) RETURNS regclass LANGUAGE plpgsql AS $$" \
	"  DECLARE jobs refcursor := 'replicate_job'; gate text; known record;" \
	"  BEGIN" \
	"   SELECT * INTO known FROM pg_temp.replicate_gates WHERE role = owner;" \
	"   IF NOT FOUND THEN" \
	"    IF NOT pg_has_role(owner, 'USAGE') THEN RAISE insufficient_privilege USING" \
	"     MESSAGE = format('role %I cannot act as owner %s', current_user, owner)," \
	"     HINT = format('On the subscriber, run: GRANT %s TO %I;', owner, current_user); END IF;" \
	"    gate := 'pg_temp.replicate_gate_' || owner::oid;" \
	"    OPEN jobs FOR SELECT '', NULL::regclass;" \
	"    EXECUTE format('CREATE TABLE %1$s AS SELECT true AS x; ALTER TABLE %1$s ALTER x SET STATISTICS 0;" \
	"     CREATE INDEX ON %1$s (x) WHERE pg_temp.replicate_enter(x); ALTER TABLE %1$s OWNER TO %2$s'," \
	"     gate, owner);" \
	"    INSERT INTO pg_temp.replicate_gates SELECT owner, indrelid, indexrelid FROM pg_index" \
	"     WHERE indrelid = gate::regclass RETURNING * INTO known;" \
	"   END IF;" \
	"   PERFORM pg_temp.replicate_require(relowner = owner AND ARRAY[known.index] =" \
	"    ARRAY(SELECT indexrelid FROM pg_index WHERE indrelid = known.relid), known.relid::regclass)" \
	"    FROM pg_class WHERE oid = known.relid;" \
	"   RETURN known.relid;" \
	"  END $$;"

/* For each need that the owner lacks and we can meet, the statements that lend and reclaim it. */
#define LOANS_FUNCTION \
	" CREATE FUNCTION pg_temp.replicate_loans(owner regrole, needs text[], OUT lend text, OUT reclaim text)" \
	" LANGUAGE plpgsql STRICT AS $$ BEGIN" \
	"  SELECT string_agg(format(CASE what WHEN 'ROWS' THEN 'ALTER TABLE %3$s NO FORCE ROW LEVEL SECURITY'" \
	"    ELSE 'GRANT %s ON %s %s TO %s' END, what, kind, name, owner), ';')," \
	"   string_agg(format(CASE what WHEN 'ROWS' THEN 'ALTER TABLE %3$s FORCE ROW LEVEL SECURITY'" \
	"    ELSE 'REVOKE %s ON %s %s FROM %s' END, what, kind, name, owner), ';') INTO lend, reclaim" \
	"  FROM (SELECT string_to_table(coalesce(m[1], 'USAGE CREATE'), ' '), coalesce(m[2], 'SCHEMA'), m[3]" \
	"   FROM unnest(needs) need, regexp_match(need, '^(?:([A-Z]+) ON ([A-Z]+) )?(.*)') m) n(what, kind, name)" \
	"  WHERE CASE WHEN what = 'ROWS' THEN" \
	"    (SELECT relforcerowsecurity AND relowner = owner FROM pg_class WHERE oid = to_regclass(name))" \
	"   WHEN what = 'REFERENCES' THEN NOT has_any_column_privilege(owner, to_regclass(name), what)" \
	"   WHEN kind = 'TABLE' THEN NOT has_table_privilege(owner, to_regclass(name), what)" \
	"   ELSE NOT has_schema_privilege(owner, to_regnamespace(name), what)" \
	"    AND has_schema_privilege(to_regnamespace(name), what || ' WITH GRANT OPTION') END;" \
	"  END $$;"

#define RUN_AS_FUNCTION \
	" CREATE FUNCTION pg_temp.replicate_run_as(owner regrole, needs text[], job text) RETURNS void" \
	" LANGUAGE plpgsql AS $$" \
	"  DECLARE jobs refcursor := 'replicate_job'; gate regclass; loans record;" \
	"  BEGIN" \
	"   IF pg_has_role(owner, current_user, 'MEMBER') THEN EXECUTE job; RETURN; END IF;" \
	"   gate := pg_temp.replicate_gate(owner);" \
	"   SELECT * INTO loans FROM pg_temp.replicate_loans(owner, needs);" \
	"   EXECUTE coalesce(loans.lend, '');" \
	"   OPEN jobs FOR SELECT job, gate;" \
	"   EXECUTE 'ANALYZE ' || gate;" \
	"   PERFORM pg_temp.replicate_require(true, gate);" \
	"   EXECUTE coalesce(loans.reclaim, '');" \
	"  END $$;"

/* A rollback may have taken them with it.  An owner's code could not have created the table. */
static const char create_functions[] =
	"DO $do$ BEGIN IF to_regclass('pg_temp.replicate_gates') IS NULL THEN" WORK_FUNCTIONS
		GATE_FUNCTION LOANS_FUNCTION RUN_AS_FUNCTION " END IF; END $do$";

/*
 * Sends a statement without parameters.  owner is quoted, or NULL for the connected role.  needs,
 * an array or NULL, are the privileges that it is lent while the statement runs, as script_loans()
 * writes them.
 */
void
owner_run(Destination *destination, const char *owner, const char *needs, const char *sql,
		  const void *tag)
{
	if (owner == NULL)
	{
		pipeline_run(destination->remote, sql, NO_PARAMETERS, tag);
		return;
	}
	if (!destination->has_owner_functions)
		pipeline_run(destination->remote, create_functions, NO_PARAMETERS, NULL);
	destination->has_owner_functions = true;
	destination->run_as.sql = "SELECT pg_temp.replicate_run_as($1::regrole, $2::text[], $3::text)";
	pipeline_execute(destination->remote, &destination->run_as,
					 (Arguments){PARAMETERS(owner, needs, sql)}, ANY_ROW_COUNT, tag);
}

void
owner_run_on(Destination *destination, const Target *target, const char *sql, const void *tag)
{
	owner_run(destination, target->owner, target->owner_needs, sql, tag);
}

/* Lifting forced row security takes a lock, which only a table that has code is worth. */
static bool
reads_as_owner(const Target *target)
{
	return target->forces_row_security ? target->runs_as_owner : target->owner != NULL;
}

static void
run_block(Destination *destination, const Target *target, const char *body, const void *tag)
{
	char *block = psprintf(
		"DECLARE arguments refcursor := 'replicate_arguments'; source refcursor := 'replicate_source';"
		" result refcursor := 'replicate_result'; a record; n bigint; BEGIN %s END",
		body);

	owner_run_on(destination, target, psprintf("DO %s", quote_literal_cstr(block)), tag);
}

/* Sends the arguments, and returns the USING clause by which a block passes them on. */
static char *
hand_over(Destination *destination, Statement *statement, Arguments arguments, const void *tag)
{
	StringInfo columns = makeStringInfo();
	StringInfo fields = makeStringInfo();
	ListCell *cell;

	foreach(cell, statement_parameters(statement))
	{
		append_item(columns, ", ",
					psprintf("%s AS p%d", (char *) lfirst(cell), foreach_current_index(cell)));
		append_item(fields, ", ", psprintf("a.p%d", foreach_current_index(cell)));
	}
	if (statement->handover.sql == NULL)
		statement->handover.sql = MemoryContextStrdup(
			GetMemoryChunkContext(statement),
			psprintf("DECLARE replicate_arguments NO SCROLL CURSOR FOR SELECT %s", columns->data));
	pipeline_execute(destination->remote, &statement->handover, arguments, ANY_ROW_COUNT, tag);
	return psprintf("USING %s", fields->data);
}

#define TAKE_ARGUMENTS "FETCH arguments INTO a; CLOSE arguments;"

/* Like pipeline_execute(), in a transaction block. */
void
owner_execute(Destination *destination, Statement *statement, Arguments arguments,
			  int64 expected_rows, const void *tag)
{
	char *using = hand_over(destination, statement, arguments, tag);
	StringInfo body = makeStringInfo();

	if (statement->form.kind == STATEMENT_ROUTINE)
		appendStringInfo(
			body, "PERFORM set_config('search_path', %s, true); ",
			quote_literal_cstr(
				target_routine(statement->target, statement->form.operation)->search_path));
	appendStringInfo(body, TAKE_ARGUMENTS " EXECUTE %s %s;",
					 quote_literal_cstr(statement->prepared.sql), using);
	if (expected_rows != ANY_ROW_COUNT)
		appendStringInfo(body,
						 " GET DIAGNOSTICS n = ROW_COUNT; IF n <> " INT64_FORMAT
						 " THEN RAISE 'found %% rows, expected " INT64_FORMAT
						 "', n USING ERRCODE = '" ROW_COUNT_STATE "'; END IF;",
						 expected_rows, expected_rows);
	run_block(destination, statement->target, body->data, tag);
}

/*
 * A cursor on a FETCH stores all its rows at the first move, and evaluates nothing after that.  Its
 * source must let go of the table, but the server looks for one of that name to describe the rows.
 */
static void
open_result(Destination *destination, const Target *target, const char *sql, const char *using)
{
	run_block(destination, target,
			  psprintf("%s OPEN source NO SCROLL FOR EXECUTE %s %s;"
					   " OPEN result NO SCROLL FOR EXECUTE 'FETCH ALL FROM replicate_source';"
					   " MOVE FORWARD 0 FROM result; CLOSE source; OPEN source FOR SELECT;",
					   using ? TAKE_ARGUMENTS : "", quote_literal_cstr(sql), using ? using : ""),
			  NULL);
}

static RemoteRows *
fetch_result(Remote *remote)
{
	RemoteRows *rows = pipeline_query(remote, "FETCH ALL FROM replicate_result", (Arguments){0});

	pipeline_run(remote, "CLOSE replicate_result", NO_PARAMETERS, NULL);
	pipeline_run(remote, "CLOSE replicate_source", NO_PARAMETERS, NULL);
	pipeline_finish_or_raise(remote, NULL);
	return rows;
}

static RemoteRows *
query(Destination *destination, const Target *target, const char *sql, Statement *statement,
	  Arguments arguments)
{
	Remote *remote = destination->remote;
	RemoteRows *rows;
	bool begins;

	if (!reads_as_owner(target))
		return pipeline_query(remote, sql, arguments);
	pipeline_finish_or_raise(remote, NULL);
	begins = !remote_in_transaction(remote);
	if (begins)
		pipeline_run(remote, "BEGIN", NO_PARAMETERS, NULL);
	open_result(destination, target, sql,
				statement ? hand_over(destination, statement, arguments, NULL) : NULL);
	rows = fetch_result(remote);
	if (begins)
		remote_run(remote, "COMMIT");
	return rows;
}

/* Like pipeline_query(), for a query on the target's table. */
RemoteRows *
owner_query(Destination *destination, const Target *target, const char *sql)
{
	return query(destination, target, sql, NULL, (Arguments){0});
}

/* The same in two halves, between which we can work.  Needs a transaction and an empty pipeline. */
void
owner_start_query(Destination *destination, const Target *target, const char *sql)
{
	if (!reads_as_owner(target))
	{
		remote_send(destination->remote, sql);
		return;
	}
	open_result(destination, target, sql, NULL);
	pipeline_dispatch(destination->remote);
}

RemoteRows *
owner_end_query(Destination *destination, const Target *target)
{
	return reads_as_owner(target) ? fetch_result(destination->remote)
								  : remote_receive_rows(destination->remote);
}

bool
owner_finds_empty(Destination *destination, const Target *target)
{
	return remote_count(owner_query(destination, target,
									psprintf("SELECT FROM %s WHERE %s LIMIT 1", target->relation,
											 target_scope(target)))) == 0;
}

RemoteRows *
owner_query_statement(Destination *destination, Statement *statement, Arguments arguments)
{
	return query(destination, statement->target, statement->prepared.sql, statement, arguments);
}

/* Returns a query with the same rows that we may run ourselves, once, in the open transaction. */
char *
owner_materialize(Destination *destination, const Target *target, const char *sql,
				  const char *column_types)
{
	if (!reads_as_owner(target))
		return pstrdup(sql);
	open_result(destination, target, sql, NULL);
	return psprintf("SELECT * FROM pg_temp.replicate_result() AS (%s)", column_types);
}
