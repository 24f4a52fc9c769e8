/*
 * retrieve.c
 *	  Brings a subscriber's rows back to the publisher.
 *
 * The rows are written in the caller's transaction, as the table's owner, and as they are: triggers
 * have had their say where the rows come from.  A row of the publisher is addressed by its ctid, so
 * one that has been changed since the comparison is left alone.
 */
#include "postgres.h"

#include "access/table.h"
#include "catalog/pg_type.h"
#include "executor/spi.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "capture/marks.h"
#include "catalog/role.h"
#include "publisher/link.h"
#include "sync/retrieve.h"

typedef struct Retrieval
{
	const Comparison *comparison;
	const bool *wanted;
	int64 *counts;
} Retrieval;

static Form_pg_attribute
attribute_of(const Source *source, int column)
{
	return TupleDescAttr(RelationGetDescr(source->relation),
						 source->target->shape->columns[column].attnum - 1);
}

/* $1 is the ctid, and the columns follow. */
static char *
statement_text(const Shape *shape, MismatchKind kind)
{
	StringInfo names = makeStringInfo();
	StringInfo values = makeStringInfo();
	char *insert;

	for (int i = 0; i < shape->ncolumns; i++)
	{
		if (shape->columns[i].is_generated)
			continue;
		appendStringInfo(names, "%s%s", names->len > 0 ? ", " : "",
						 quote_identifier(shape->columns[i].name));
		appendStringInfo(values, "%s$%d", values->len > 0 ? ", " : "", i + 2);
	}
	insert = psprintf("INSERT INTO %s%s OVERRIDING SYSTEM VALUE SELECT %s", shape->name,
					  names->len > 0 ? psprintf(" (%s)", names->data) : "", values->data);
	if (kind == MISMATCH_EXTRA)
		return insert;
	if (kind == MISMATCH_MISSING)
		return psprintf("DELETE FROM ONLY %s WHERE ctid = $1", shape->name);

	resetStringInfo(values);
	for (int i = 0; i < shape->ncolumns; i++)
		if (!shape->columns[i].is_generated && !shape->columns[i].is_always_identity)
			appendStringInfo(values, "%s%s = $%d", values->len > 0 ? ", " : "",
							 quote_identifier(shape->columns[i].name), i + 2);
	return psprintf("UPDATE ONLY %s SET %s WHERE ctid = $1", shape->name, values->data);
}

static SPIPlanPtr
prepare(const Source *source, MismatchKind kind)
{
	int ncolumns = source->target->shape->ncolumns;
	Oid *types = palloc((ncolumns + 1) * sizeof(Oid));

	types[0] = TIDOID;
	for (int i = 0; i < ncolumns; i++)
		types[i + 1] = attribute_of(source, i)->atttypid;
	return SPI_prepare(statement_text(source->target->shape, kind), ncolumns + 1, types);
}

static void
put_row(StringInfo request, const Target *target, const Mismatch *mismatch)
{
	source_put_tid(request, mismatch->publisher_tid);
	for (int i = 0; i < target->shape->ncolumns && mismatch->kind != MISMATCH_MISSING; i++)
		bytes_put_text(request, remote_text(mismatch->subscriber_rows, mismatch->subscriber_row,
											target->columns[i].name));
}

/* Takes what put_row() has put, and returns whether a row was written. */
static bool
write_row(const Source *source, MismatchKind kind, SPIPlanPtr plan, Bytes *request)
{
	int ncolumns = source->target->shape->ncolumns;
	Datum *values = palloc0((ncolumns + 1) * sizeof(Datum));
	char *nulls = memset(palloc(ncolumns + 1), 'n', ncolumns + 1);
	ItemPointerData tid = source_take_tid(request);

	values[0] = PointerGetDatum(&tid);
	nulls[0] = ItemPointerIsValid(&tid) ? ' ' : 'n';
	for (int i = 0; i < ncolumns && kind != MISMATCH_MISSING; i++)
	{
		char *text = bytes_take_text(request);
		Oid function;
		Oid io_parameter;

		getTypeInputInfo(attribute_of(source, i)->atttypid, &function, &io_parameter);
		values[i + 1] =
			OidInputFunctionCall(function, text, io_parameter, attribute_of(source, i)->atttypmod);
		nulls[i + 1] = text != NULL ? ' ' : 'n';
	}

	if (SPI_execute_plan(plan, values, nulls, false, 0) < 0)
		elog(ERROR, "could not write a row of table %s", source->target->shape->name);
	return SPI_processed > 0;
}

/* Mends rows of one kind, and says of each whether it was written. */
void
retrieve_serve(Bytes *request, StringInfo reply)
{
	Source source = source_open(request);
	MismatchKind kind = bytes_take8(request);
	int level = settings_push((Setting[]){{"session_replication_role", "replica"}, {NULL}});
	SPIPlanPtr plan = NULL;

	marks_write(MARK_ORIGIN, bytes_take32(request));
	SPI_connect();
	while (request->size > 0)
	{
		SavedRole saved = role_assume(source.relation->rd_rel->relowner);

		plan = plan ? plan : prepare(&source, kind);
		bytes_put8(reply, write_row(&source, kind, plan, request));
		role_restore(saved);
	}
	SPI_finish();
	AtEOXact_GUC(false, level);
	table_close(source.relation, AccessShareLock);
}

static void
retrieve_kind(const Retrieval *retrieval, const List *mismatches, MismatchKind kind)
{
	const Comparison *comparison = retrieval->comparison;
	const Subscription *subscription = comparison->views.destination->subscription;
	StringInfo request = source_begin_request(subscription, comparison->digest.target);
	List *chosen = NIL;
	ListCell *cell;
	Bytes reply;

	foreach(cell, mismatches)
		if (((Mismatch *) lfirst(cell))->kind == kind)
			chosen = lappend(chosen, lfirst(cell));
	if (chosen == NIL || !retrieval->wanted[kind])
		return;

	bytes_put8(request, kind);
	bytes_put32(request, subscription->id);
	foreach(cell, chosen)
		put_row(request, comparison->digest.target, lfirst(cell));
	reply = publisher_call(SERVICE(retrieve_serve), request);

	foreach(cell, chosen)
	{
		bool is_written = bytes_take8(&reply);

		retrieval->counts[kind] += is_written;
		if (is_written && kind != MISMATCH_EXTRA)
		{
			Conflict conflict = mismatch_describe(comparison, lfirst(cell));

			conflict_record_here(subscription->name, &conflict);
		}
	}
}

static void
retrieve_batch(const Comparison *comparison, const List *mismatches, void *retrieval)
{
	retrieve_kind(retrieval, mismatches, MISMATCH_MISSING);
	retrieve_kind(retrieval, mismatches, MISMATCH_DIFFERENT);
	retrieve_kind(retrieval, mismatches, MISMATCH_EXTRA);
}

/* A mark covers the changes of its own subtransaction. */
static void
retrieve_marked(void *retrieval)
{
	mismatch_visit_all(((Retrieval *) retrieval)->comparison, retrieve_batch, retrieval);
}

/* wanted and counts are by MismatchKind.  The comparison's digests must have been compared. */
void
retrieve_table(Comparison *comparison, const bool *wanted, int64 *counts)
{
	comparison->lists_surplus = wanted[MISMATCH_MISSING];
	if (comparison->differing_buckets != NULL)
		catalog_in_subtransaction(retrieve_marked, &(Retrieval){comparison, wanted, counts}, true);
}
