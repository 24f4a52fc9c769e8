/*
 * retrieve.c
 *	  Brings a subscriber's rows back to the publisher.
 *
 * The rows are written in the caller's transaction, as the table's owner, and as they are: triggers
 * have had their say where the rows come from.  A row of the publisher is addressed by its ctid, so
 * one that has been changed since the comparison is left alone.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "executor/spi.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "capture/marks.h"
#include "catalog/role.h"
#include "sync/retrieve.h"

typedef struct Retrieval
{
	const Comparison *comparison;
	const bool *wanted;
	int64 *counts;
} Retrieval;

static Form_pg_attribute
attribute_of(const Comparison *comparison, int column)
{
	return TupleDescAttr(RelationGetDescr(comparison->source.relation),
						 comparison->source.target->shape->columns[column].attnum - 1);
}

/* $1 is the ctid, and the columns follow. */
static char *
statement_text(const Comparison *comparison, MismatchKind kind)
{
	const Target *target = comparison->digest.target;
	const Shape *shape = comparison->source.target->shape;
	StringInfo names = makeStringInfo();
	StringInfo values = makeStringInfo();
	char *insert;

	for (int i = 0; i < shape->ncolumns; i++)
	{
		if (shape->columns[i].is_generated)
			continue;
		appendStringInfo(names, "%s%s", names->len > 0 ? ", " : "", target->columns[i].name);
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
							 target->columns[i].name, i + 2);
	return psprintf("UPDATE ONLY %s SET %s WHERE ctid = $1", shape->name, values->data);
}

static SPIPlanPtr
prepare(const Comparison *comparison, MismatchKind kind)
{
	int ncolumns = comparison->source.target->shape->ncolumns;
	Oid *types = palloc((ncolumns + 1) * sizeof(Oid));

	types[0] = TIDOID;
	for (int i = 0; i < ncolumns; i++)
		types[i + 1] = attribute_of(comparison, i)->atttypid;
	return SPI_prepare(statement_text(comparison, kind), ncolumns + 1, types);
}

/* Returns whether a row was written. */
static bool
execute(const Comparison *comparison, SPIPlanPtr plan, Mismatch *mismatch)
{
	const Target *target = comparison->digest.target;
	int ncolumns = target->shape->ncolumns;
	Datum *values = palloc0((ncolumns + 1) * sizeof(Datum));
	char *nulls = memset(palloc(ncolumns + 1), 'n', ncolumns + 1);

	values[0] = PointerGetDatum(&mismatch->publisher_tid);
	nulls[0] = ItemPointerIsValid(&mismatch->publisher_tid) ? ' ' : 'n';
	for (int i = 0; i < ncolumns && mismatch->subscriber_rows != NULL; i++)
	{
		char *text = remote_text(mismatch->subscriber_rows, mismatch->subscriber_row,
								 target->columns[i].name);
		Oid function;
		Oid io_parameter;

		getTypeInputInfo(attribute_of(comparison, i)->atttypid, &function, &io_parameter);
		values[i + 1] = OidInputFunctionCall(function, text, io_parameter,
											 attribute_of(comparison, i)->atttypmod);
		nulls[i + 1] = text != NULL ? ' ' : 'n';
	}
	if (SPI_execute_plan(plan, values, nulls, false, 0) < 0)
		elog(ERROR, "could not write a row of table %s", target->shape->name);
	return SPI_processed > 0;
}

static void
retrieve_batch(const Comparison *comparison, const List *mismatches, void *argument)
{
	static const MismatchKind order[] = {MISMATCH_MISSING, MISMATCH_DIFFERENT, MISMATCH_EXTRA};
	const Retrieval *retrieval = argument;
	ListCell *cell;

	SPI_connect();
	for (size_t i = 0; i < lengthof(order); i++)
	{
		SPIPlanPtr plan = NULL;

		foreach(cell, mismatches)
		{
			Mismatch *mismatch = lfirst(cell);
			SavedRole saved;
			bool is_written;

			if (mismatch->kind != order[i] || !retrieval->wanted[mismatch->kind])
				continue;
			saved = role_assume(comparison->source.relation->rd_rel->relowner);
			plan = plan ? plan : prepare(comparison, mismatch->kind);
			is_written = execute(comparison, plan, mismatch);
			role_restore(saved);
			retrieval->counts[mismatch->kind] += is_written;
			if (is_written && mismatch->kind != MISMATCH_EXTRA)
			{
				Conflict conflict = mismatch_describe(comparison, mismatch);

				conflict_record_here(comparison->views.destination->subscription->name, &conflict);
			}
		}
	}
	SPI_finish();
}

/* The mark covers the changes of its own subtransaction. */
static void
retrieve_marked(void *argument)
{
	const Comparison *comparison = ((Retrieval *) argument)->comparison;
	int level = settings_push((Setting[]){{"session_replication_role", "replica"}, {NULL}});

	marks_write(MARK_ORIGIN, comparison->views.destination->subscription->id);
	mismatch_visit_all(comparison, retrieve_batch, argument);
	AtEOXact_GUC(false, level);
}

/* wanted and counts are by MismatchKind.  The comparison's digests must have been compared. */
void
retrieve_table(Comparison *comparison, const bool *wanted, int64 *counts)
{
	comparison->lists_surplus = wanted[MISMATCH_MISSING];
	if (comparison->differing_buckets != NULL)
		catalog_in_subtransaction(retrieve_marked, &(Retrieval){comparison, wanted, counts}, true);
}
