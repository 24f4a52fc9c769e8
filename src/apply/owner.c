/*
 * owner.c
 *	  Runs statements on the subscriber with no more than an owner's rights.
 *
 * Code escapes SET ROLE by RESET ROLE, and a SECURITY DEFINER function by a deferred trigger or a
 * held cursor.  It cannot escape a security-restricted operation, and ANALYZE is one: it evaluates
 * the predicates of a table's indexes as the table's owner.  So each owner gets a temporary table
 *of one row, the gate, whose predicate runs a job.  Jobs, their arguments and their results pass
 * through cursors, which leaves nothing to vacuum and nothing behind the session.
 *
 * Even planning a query runs a table's code, since it simplifies index expressions and checks.
 */
#include "postgres.h"

#include "utils/builtins.h"
#include "utils/memutils.h"

#include "apply/owner.h"

/* A rollback may have taken the functions with it. */
static const char create_functions[] =
	"DO $do$ BEGIN IF to_regproc('pg_temp.replicate_run_as') IS NOT NULL THEN RETURN; END IF;"
	" CREATE FUNCTION pg_temp.replicate_work() RETURNS boolean LANGUAGE plpgsql AS $$"
	"  DECLARE jobs refcursor := 'replicate_job'; job text;"
	"  BEGIN FETCH jobs INTO job; IF FOUND THEN EXECUTE job; END IF; RETURN false; END $$;"
	" CREATE FUNCTION pg_temp.replicate_enter(boolean) RETURNS boolean IMMUTABLE LANGUAGE plpgsql"
	"  AS 'BEGIN RETURN pg_temp.replicate_work(); END';"
	" GRANT EXECUTE ON FUNCTION pg_temp.replicate_work, pg_temp.replicate_enter TO PUBLIC;"
	" CREATE FUNCTION pg_temp.replicate_result() RETURNS SETOF record LANGUAGE plpgsql AS $$"
	"  BEGIN RETURN QUERY EXECUTE 'FETCH ALL FROM replicate_result';"
	"  EXECUTE 'CLOSE replicate_result'; END $$;"
	" CREATE FUNCTION pg_temp.replicate_run_as(owner regrole, schemas text[], job text) RETURNS void"
	" LANGUAGE plpgsql AS $$"
	"  DECLARE jobs refcursor := 'replicate_job'; gate text := 'pg_temp.replicate_gate_' || owner::oid;"
	"   loans text[]; loan text;"
	"  BEGIN"
	"   IF pg_has_role(owner, current_user, 'MEMBER') THEN EXECUTE job; RETURN; END IF;"
	"   IF to_regclass(gate) IS NULL THEN"
	"    IF NOT pg_has_role(owner, 'USAGE') THEN RAISE insufficient_privilege USING"
	"     MESSAGE = format('role %I cannot act as owner %s', current_user, owner),"
	"     HINT = format('On the subscriber, run: GRANT %s TO %I;', owner, current_user); END IF;"
	"    OPEN jobs FOR SELECT '' WHERE false;"
	"    EXECUTE format('CREATE TABLE %1$s AS SELECT true AS x; ALTER TABLE %1$s ALTER x SET STATISTICS 0;"
	"     CREATE INDEX ON %1$s (x) WHERE pg_temp.replicate_enter(x); ALTER TABLE %1$s OWNER TO %2$s',"
	"     gate, owner);"
	"    CLOSE jobs;"
	"   END IF;"
	"   IF schemas IS NOT NULL THEN"
	"    loans := ARRAY(SELECT format('%s ON SCHEMA %s', p, n) FROM unnest(schemas) s, to_regnamespace(s) n,"
	"     unnest('{USAGE,CREATE}'::text[]) p WHERE NOT has_schema_privilege(owner, n, p) GROUP BY p, n);"
	"    FOREACH loan IN ARRAY loans LOOP EXECUTE format('GRANT %s TO %s', loan, owner); END LOOP;"
	"   END IF;"
	"   OPEN jobs FOR SELECT job;"
	"   EXECUTE 'ANALYZE ' || gate;"
	"   MOVE jobs;"
	"   IF FOUND THEN RAISE object_in_use USING MESSAGE = format('table %s was tampered with', gate); END IF;"
	"   CLOSE jobs;"
	"   FOREACH loan IN ARRAY coalesce(loans, '{}') LOOP"
	"    EXECUTE format('REVOKE %s FROM %s', loan, owner); END LOOP;"
	"  END $$;"
	" END $do$";

/*
 * Sends a statement without parameters.  owner is quoted, or NULL for the connected role.  schemas,
 * an array or NULL, are those in which it has created on the publisher; it may do so there too, for
 * as long as the statement runs.
 */
void
owner_run(Destination *destination, const char *owner, const char *schemas, const char *sql,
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
	destination->run_as.sql = "SELECT pg_temp.replicate_run_as($1, $2, $3)";
	pipeline_execute(destination->remote, &destination->run_as,
					 (Arguments){PARAMETERS(owner, schemas, sql)}, ANY_ROW_COUNT, tag);
}

/* Forced row security would hide rows from the owner, so it is lifted where nobody sees that. */
void
owner_run_on(Destination *destination, const Target *target, const char *sql, const void *tag)
{
	bool lifts = target->owner != NULL && target->forces_row_security;

	if (lifts)
		pipeline_run(destination->remote,
					 psprintf("ALTER TABLE %s NO FORCE ROW LEVEL SECURITY", target->name),
					 NO_PARAMETERS, tag);
	owner_run(destination, target->owner, NULL, sql, tag);
	if (lifts)
		pipeline_run(destination->remote,
					 psprintf("ALTER TABLE %s FORCE ROW LEVEL SECURITY", target->name),
					 NO_PARAMETERS, tag);
}

/* Only a table that is known to have code is worth the lock for that. */
static bool
reads_as_owner(const Target *target)
{
	return target->forces_row_security ? target->runs_as_owner : target->owner != NULL;
}

static void
run_block(Destination *destination, const Target *target, const char *body, const void *tag)
{
	char *block = psprintf(
		"DECLARE arguments refcursor := 'replicate_arguments'; result refcursor := 'replicate_result'; a record; n bigint; BEGIN %s END",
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

/* The cursor is rewound over stored rows, so that fetching from it evaluates nothing. */
static void
open_result(Destination *destination, const Target *target, const char *sql, const char *using)
{
	run_block(
		destination, target,
		psprintf(
			"%s OPEN result SCROLL FOR EXECUTE %s %s; MOVE FORWARD ALL FROM result; MOVE ABSOLUTE 0 FROM result;",
			using ? TAKE_ARGUMENTS : "",
			quote_literal_cstr(
				psprintf("WITH stored_rows AS MATERIALIZED (%s) SELECT * FROM stored_rows", sql)),
			using ? using : ""),
		NULL);
}

static RemoteRows *
fetch_result(Remote *remote)
{
	RemoteRows *rows = pipeline_query(remote, "FETCH ALL FROM replicate_result", (Arguments){0});

	remote_run(remote, "CLOSE replicate_result");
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
