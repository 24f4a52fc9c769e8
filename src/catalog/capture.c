/*
 * capture.c
 *	  The durable state of capture and of the queue's segments.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/stratnum.h"
#include "access/table.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "catalog/capture.h"
#include "catalog/subscription.h"

bool
capture_is_wanted(void)
{
	return catalog_query("SELECT FROM replicate.wanted_workers WHERE kind = 'capture'",
						 NO_PARAMETERS)
			   ->count > 0;
}

List *
capture_load_publications(void)
{
	Rows *rows = catalog_query("SELECT id FROM replicate.publication_settings", NO_PARAMETERS);
	List *publications = NIL;

	for (int i = 0; i < rows->count; i++)
		publications = lappend_int(publications, (int) rows_integer(rows, i, "id"));
	return publications;
}

/* Returns the publications that hold a table; during decoding, those that held it then. */
List *
capture_publications_of(Oid relid)
{
	Oid articles_relid = catalog_relid("publication_tables");
	List *publications = NIL;
	Relation articles;
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple tuple;
	bool is_null;

	if (!OidIsValid(articles_relid))
		return NIL;
	articles = table_open(articles_relid, AccessShareLock);
	ScanKeyInit(&key, get_attnum(articles_relid, "relid"), BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(relid));
	scan =
		systable_beginscan(articles, catalog_relid("publication_tables_pkey"), true, NULL, 1, &key);
	while ((tuple = systable_getnext(scan)) != NULL)
	{
		Datum id = heap_getattr(tuple, get_attnum(articles_relid, "publication_id"),
								RelationGetDescr(articles), &is_null);

		publications = lappend_int(publications, DatumGetInt32(id));
	}
	systable_endscan(scan);
	table_close(articles, AccessShareLock);
	return publications;
}

static Rows *
load_state(void)
{
	return catalog_query("SELECT * FROM replicate.capture_state", NO_PARAMETERS);
}

XLogRecPtr
capture_load_watermark(void)
{
	return rows_lsn(load_state(), 0, "watermark");
}

void
capture_store_watermark(XLogRecPtr lsn)
{
	catalog_query("UPDATE replicate.capture_state SET watermark = $1::pg_lsn",
				  PARAMETERS(lsn_to_text(lsn)));
}

/* Returns why capture last had to begin anew, or NULL. */
char *
capture_load_gap(void)
{
	return rows_text(load_state(), 0, "last_gap");
}

/* It also stands as the error until the new slot works. */
void
capture_store_gap(const char *cause)
{
	catalog_query("UPDATE replicate.capture_state SET last_gap = $1, last_error = $1, hint ="
				  " 'A new slot begins when the transactions that are running have ended.'",
				  PARAMETERS(cause));
	catalog_query("SELECT replicate.log_event(NULL, 'gap', $1)", PARAMETERS(cause));
}

/* NULL clears the error. */
void
capture_store_error(const ErrorData *error)
{
	catalog_query("UPDATE replicate.capture_state SET last_error = $1, hint = $2"
				  " WHERE last_error IS DISTINCT FROM $1",
				  PARAMETERS(error ? error_summary(error) : NULL, error ? error->hint : NULL));
}

int
capture_load_open_segment(void)
{
	Rows *rows = catalog_query("SELECT number FROM replicate.queue_segments WHERE state = 'open'",
							   NO_PARAMETERS);

	return (int) rows_integer(rows, 0, "number");
}

int
capture_rotate_segments(bool *is_full)
{
	Rows *rows = catalog_query("SELECT * FROM replicate.rotate_queue()", NO_PARAMETERS);

	*is_full = rows_boolean(rows, 0, "is_full");
	return (int) rows_integer(rows, 0, "segment");
}

void
capture_settle_segments(int pinned_mask, XLogRecPtr head)
{
	catalog_query(
		"UPDATE replicate.queue_segments SET needed_until = $2::pg_lsn"
		" WHERE state = 'sealed' AND needed_until IS NULL AND $1::int & (1 << number) = 0",
		PARAMETERS(integer_to_text(pinned_mask), lsn_to_text(head)));
}
