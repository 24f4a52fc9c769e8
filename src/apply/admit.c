/*
 * admit.c
 *	  Decides what a captured change comes to for one subscriber.
 *
 * Everything that is withheld is taken out here, on the publisher.  An update whose row enters a
 * filter becomes an insert, and one whose row leaves it a delete.
 */
#include "postgres.h"

#include "apply/admit.h"
#include "apply/exchange.h"
#include "apply/join.h"
#include "apply/repair.h"

/* A hub takes whatever a site's publication has held at any time. */
static Route *
route_for_upload(Destination *destination, Bytes shape)
{
	const ShapeArticle *article =
		shape_find_article(shape_decode_articles(shape), destination->subscription->publication);
	Route *route;

	if (article == NULL || shape_is_record(shape_decode_relid(shape)))
		return NULL;
	route = destination_add_route(destination, shape_decode_relid(shape));
	route->planned_article = article->id;
	route->is_loaded = true;
	return route;
}

/*
 * Returns the route on which rows of this shape are delivered, or NULL.  *target is NULL if the
 * shape has not been resolved yet.
 */
Route *
admit_shape(Destination *destination, Bytes shape, Target **target)
{
	Route *route = exchange_is_upload(destination)
					   ? route_for_upload(destination, shape)
					   : destination_route(destination, shape_decode_relid(shape));
	const ShapeArticle *article;

	if (route == NULL || !route->is_loaded)
		return NULL;
	*target = destination_known_target(route, shape);
	if (*target != NULL)
		return (*target)->article == route->planned_article ? route : NULL;
	article =
		shape_find_article(shape_decode_articles(shape), destination->subscription->publication);
	return article != NULL && article->id == route->planned_article ? route : NULL;
}

/* Is this the shape of DDL or of a call that the subscriber is to run? */
bool
admit_record(const Destination *destination, Bytes shape, XLogRecPtr lsn)
{
	const Subscription *subscription = destination->subscription;
	Oid relid = shape_decode_relid(shape);

	if (!shape_is_record(relid) || exchange_is_upload(destination) ||
		shape_find_article(shape_decode_articles(shape), subscription->publication) == NULL)
		return false;
	if (relid == DDL_RELID)
		return lsn > destination->schema_lsn && !subscription_skips(subscription, lsn, relid);
	return lsn > destination->takes_calls_after && !subscription_skips_part(subscription, lsn);
}

/* Says why the stream cannot bring the table past such a change, or returns NULL. */
const char *
admit_obstacle(const Target *target, Operation operation)
{
	if (unlikely(operation == OPERATION_OVERSIZE))
		return psprintf("a change of table %s was too large to be captured", target->shape->name);
	if (unlikely(target->shape->identity == IDENTITY_NONE) &&
		(operation == OPERATION_UPDATE || operation == OPERATION_DELETE))
		return psprintf("table %s was changed while it had no replica identity",
						target->shape->name);
	return NULL;
}

static Row
narrow_row(const Target *target, Row row)
{
	Bytes *values;
	int kept = 0;

	if (row == NULL || target->shape == target->source)
		return row;
	values = palloc(target->source->ncolumns * sizeof(Bytes));
	row_split(row, target->source->ncolumns, values);
	for (int i = 0; i < target->source->ncolumns; i++)
		if (bms_is_member(target->source->columns[i].attnum, target->options.columns))
			values[kept++] = values[i];
	return row_join(values, kept);
}

/* Call this while handling the filter's error.  The row has the target's shape. */
pg_noreturn static void
report_filter_failure(MemoryContext context, const Target *target, Row row, XLogRecPtr lsn)
{
	ErrorData *error;

	MemoryContextSwitchTo(context);
	error = CopyErrorData();
	FlushErrorState();
	if (error_may_pass(error->sqlerrcode))
		ReThrowError(error);
	repair_note_place(lsn, &(Change){unconstify(Target *, target), .new_row = row});
	ereport(
		ERROR, errcode(error->sqlerrcode),
		errmsg("the row filter of table %s fails for row %s: %s", target->shape->name,
			   repair_fault_place.key, error->message),
		errhint("Change the filter with replicate.alter_article(), which also mends the table."));
}

static bool
passes_filter(const Target *target, Row row, XLogRecPtr lsn)
{
	MemoryContext context = CurrentMemoryContext;
	volatile bool passes = true;

	PG_TRY();
	{
		passes = filter_passes_row(target->filter, row);
	}
	PG_CATCH();
	{
		report_filter_failure(context, target, narrow_row(target, row), lsn);
	}
	PG_END_TRY();
	return passes;
}

static JudgedRow
judge(Destination *destination, const Target *target, Row row, XLogRecPtr lsn)
{
	bool passes = row != NULL && (target->filter == NULL || passes_filter(target, row, lsn));

	return (JudgedRow){row, passes && (!target->options.is_joined ||
									   join_has_parent(destination->joins, target->source, row))};
}

static bool
select_rows(Destination *destination, Change *change, XLogRecPtr lsn)
{
	const Target *target = change->target;
	bool is_partial = change->new_row != NULL && !change->is_whole && change->old_row != NULL;
	JudgedRow after =
		judge(destination, target,
			  is_partial ? row_complete(change->new_row, change->old_row, target->source->ncolumns)
						 : change->new_row,
			  lsn);
	JudgedRow before = change->operation == OPERATION_UPDATE && change->old_row == NULL
						   ? after
						   : judge(destination, target, change->old_row, lsn);

	if (destination->joins != NULL)
		join_note_change(destination->joins, target->source, before, after);
	if (!before.is_published && !after.is_published)
		return false;

	/* An update carries unchanged large values only if somebody needs them. */
	if (!after.is_published)
		*change = (Change){change->target, before.row, NULL, OPERATION_DELETE, true};
	else if (!before.is_published)
		*change = (Change){change->target, NULL, after.row, OPERATION_INSERT, true};
	else if (target->options.on_update != NULL || target->options.is_joined ||
			 target->shape->identity != IDENTITY_KEY)
		change->new_row = after.row;
	change->old_row = narrow_row(target, change->old_row);
	change->new_row = narrow_row(target, change->new_row);
	if (change->new_row != NULL && !change->is_whole)
		change->is_whole = row_check(change->new_row, target->shape->ncolumns);
	return true;
}

/* A verdict must arrive even if its row is withheld, of which it then tells only the key. */
static bool
admit_exchanged(Destination *destination, FrameChange source, XLogRecPtr lsn, Change *change)
{
	Target *target = change->target;
	bool began = source.is_verdict && catalog_begin();
	bool is_wanted = exchange_admit(destination, target, &source, lsn);
	ChangeVersion *version;

	*change = (Change){target, source.old_row, source.new_row, source.operation};
	if (is_wanted && source.is_verdict && source.new_row != NULL &&
		!judge(destination, target, source.new_row, lsn).is_published)
		*change =
			(Change){target, row_keep_key(target->shape, source.new_row), NULL, OPERATION_DELETE};
	else if (is_wanted && target->is_selective && !source.is_verdict &&
			 source.operation != OPERATION_TRUNCATE)
		is_wanted = select_rows(destination, change, lsn);
	catalog_end(began);
	if (!is_wanted)
		return false;

	change->version = version = palloc(sizeof(ChangeVersion));
	*version =
		(ChangeVersion){source.stamp, source.is_verdict ? source.origin : 0, source.is_verdict};
	return true;
}

/*
 * Fills in the change, whose target is set, and returns whether the subscriber gets it.  Needs a
 * transaction.  The rows may be those of the source.
 */
bool
admit_change(Destination *destination, Route *route, const FrameChange *source, XLogRecPtr lsn,
			 Change *change)
{
	Target *target = change->target;

	*change = (Change){target, source->old_row, source->new_row, source->operation, true};
	if (change->old_row != NULL)
		row_check(change->old_row, target->source->ncolumns);
	if (change->new_row != NULL)
		change->is_whole = row_check(change->new_row, target->source->ncolumns);
	if (target->is_exchanged)
		return admit_exchanged(destination, *source, lsn, change);
	if (source->origin == destination->subscription->id || source->is_verdict)
		return false;
	if (unlikely(!change->is_whole) && change->old_row != NULL)
		route->last_partial_move = lsn;

	if (target->is_selective && change->operation == OPERATION_TRUNCATE &&
		destination->joins != NULL)
		join_note_all(destination->joins, route->relid);
	else if (target->is_selective && change->operation != OPERATION_TRUNCATE &&
			 !select_rows(destination, change, lsn))
		return false;

	if (likely(!source->is_reload))
		return !target->is_selective || !article_ignores(&target->options, change->operation);
	change->bypasses_routine = true;
	if (route->kept_rows)
		change->operation = OPERATION_UPDATE;
	return !route->kept_rows || target->has_unique_key;
}

/* Does a row of the table pass the target's row filter?  The encoder is for the target's shape. */
bool
admit_slot(const Target *target, RowEncoder *encoder, TupleTableSlot *slot)
{
	MemoryContext context = CurrentMemoryContext;
	volatile bool passes = true;

	PG_TRY();
	{
		passes = filter_passes_slot(target->filter, slot);
	}
	PG_CATCH();
	{
		StringInfo row;

		MemoryContextSwitchTo(context);
		row = makeStringInfo();
		row_load_slot(encoder, slot);
		row_encode(encoder, row);
		report_filter_failure(context, target, row->data, InvalidXLogRecPtr);
	}
	PG_END_TRY();
	return passes;
}
