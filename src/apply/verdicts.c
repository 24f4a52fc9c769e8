/*
 * verdicts.c
 *	  Has a remote publisher evaluate a row filter.
 *
 * A distributor lacks the publisher's own functions, types and collations.  Filters are immutable,
 * so each answer is kept, and those that will be needed soon are fetched with it.
 */
#include "postgres.h"

#include "access/xact.h"
#include "common/hashfn.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"

#include "apply/filter.h"
#include "apply/verdicts.h"
#include "publisher/link.h"

#define MOST_KEPT_BYTES (4 * 1024 * 1024)

typedef struct Verdict
{
	Row inputs; /* the other columns are absent */
	bool is_known;
	bool passes;
} Verdict;

struct Verdicts
{
	const Shape *shape;
	const Bitmapset *attnums;
	StringInfoData preamble; /* of each request */

	MemoryContext context; /* of the rest */
	HTAB *table;
	List *expected;
};

static uint32
hash_row(const void *key, Size size)
{
	return hash_bytes(*(const unsigned char *const *) key, row_size(*(const Row *) key));
}

static int
compare_rows(const void *a, const void *b, Size size)
{
	return !bytes_equal(row_values(*(const Row *) a), row_values(*(const Row *) b));
}

static void
forget(Verdicts *verdicts)
{
	HASHCTL options = {.keysize = sizeof(Row),
					   .entrysize = sizeof(Verdict),
					   .hash = hash_row,
					   .match = compare_rows,
					   .hcxt = verdicts->context};

	MemoryContextReset(verdicts->context);
	verdicts->table = hash_create("verdicts", 64, &options,
								  HASH_ELEM | HASH_FUNCTION | HASH_COMPARE | HASH_CONTEXT);
	verdicts->expected = NIL;
}

Verdicts *
verdicts_create(const ArticleOptions *options, const char *parameters, const Shape *shape)
{
	Verdicts *verdicts = palloc(sizeof(Verdicts));
	Bytes encoded = shape_encode(shape);

	*verdicts = (Verdicts){shape, options->asked_columns};
	initStringInfo(&verdicts->preamble);
	bytes_put64(&verdicts->preamble, options->version);
	bytes_put_string(&verdicts->preamble, parameters);
	bytes_put_sized(&verdicts->preamble, encoded.data, encoded.size);
	verdicts->context =
		AllocSetContextCreate(CurrentMemoryContext, "verdicts", ALLOCSET_DEFAULT_SIZES);
	forget(verdicts);
	return verdicts;
}

static Row
inputs_of(const Verdicts *verdicts, Row row)
{
	const char *cursor = row_values(row).data;
	StringInfoData out = {.data = palloc(64), .maxlen = 64};
	int start = bytes_begin_sized(&out);

	for (int i = 0; i < verdicts->shape->ncolumns; i++)
	{
		Bytes value = value_next(&cursor);

		if (bms_is_member(verdicts->shape->columns[i].attnum, verdicts->attnums))
			value_copy(&out, value);
		else
			bytes_put32(&out, VALUE_ABSENT);
	}
	bytes_end_sized(&out, start);
	return out.data;
}

static Verdict *
find_verdict(Verdicts *verdicts, Row row)
{
	Row inputs = inputs_of(verdicts, row);
	bool found;
	Verdict *verdict = hash_search(verdicts->table, &inputs, HASH_ENTER, &found);

	if (!found)
	{
		MemoryContext caller = MemoryContextSwitchTo(verdicts->context);

		*verdict = (Verdict){row_copy(inputs)};
		verdicts->expected = lappend(verdicts->expected, verdict);
		MemoryContextSwitchTo(caller);
	}

	pfree(unconstify(char *, inputs));
	return verdict;
}

void
verdicts_expect(Verdicts *verdicts, Row row)
{
	if (verdicts->expected == NIL &&
		MemoryContextMemAllocated(verdicts->context, true) > MOST_KEPT_BYTES)
		forget(verdicts);
	find_verdict(verdicts, row);
}

bool
verdicts_ask(Verdicts *verdicts, Row row)
{
	Verdict *verdict = find_verdict(verdicts, row);
	StringInfo request;
	ListCell *cell;
	Bytes reply;

	if (verdict->is_known)
		return verdict->passes;

	request = makeStringInfo();
	bytes_put(request, verdicts->preamble.data, verdicts->preamble.len);
	bytes_put(request, verdict->inputs, row_size(verdict->inputs));
	foreach(cell, verdicts->expected)
		bytes_put(request, ((Verdict *) lfirst(cell))->inputs,
				  row_size(((Verdict *) lfirst(cell))->inputs));

	reply = publisher_call(SERVICE(verdicts_serve), request);
	verdict->passes = bytes_take8(&reply);
	verdict->is_known = true;
	for (int i = 0; reply.size > 0 && i < list_length(verdicts->expected); i++)
	{
		Verdict *other = list_nth(verdicts->expected, i);

		other->passes = bytes_take8(&reply);
		other->is_known = true;
	}
	list_free(verdicts->expected);
	verdicts->expected = NIL;
	return verdict->passes;
}

typedef struct Judging
{
	Filter *filter;
	Bytes *rows;
	StringInfo reply;
} Judging;

static void
judge_all(void *argument)
{
	const Judging *judging = argument;

	while (judging->rows->size > 0)
		bytes_put8(judging->reply, filter_passes_row(judging->filter, row_take(judging->rows)));
}

/* Only the first row's error is raised.  Any other ends the reply, and comes again in its turn. */
void
verdicts_serve(Bytes *request, StringInfo reply)
{
	ArticleOptions options = article_load_options((int64) bytes_take64(request));
	char *parameters = bytes_take_string(request);
	Filter *filter = filter_create(&options, parameters, shape_decode(bytes_take_sized(request)));
	MemoryContext context = CurrentMemoryContext;

	bytes_put8(reply, filter_passes_row(filter, row_take(request)));
	PG_TRY();
	{
		catalog_in_subtransaction(judge_all, &(Judging){filter, request, reply}, false);
	}
	PG_CATCH();
	{
		if (geterrcode() == ERRCODE_QUERY_CANCELED)
			PG_RE_THROW();
		MemoryContextSwitchTo(context);
		FlushErrorState();
	}
	PG_END_TRY();
}
