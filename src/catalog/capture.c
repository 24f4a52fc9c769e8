/*
 * capture.c
 *	  The durable state of the current publisher's capture and queue segments.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/stratnum.h"
#include "access/table.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "catalog/capture.h"
#include "catalog/publisher.h"
#include "catalog/subscription.h"
#include "format/shape.h"

bool
capture_is_wanted(void)
{
	return catalog_query(
			   "SELECT FROM replicate.wanted_workers WHERE kind = 'capture' AND subscription = $1::int",
			   PARAMETERS(integer_to_text(current_publisher)))
			   ->count > 0;
}

List *
capture_load_publications(void)
{
	Rows *rows = catalog_query(
		"SELECT source_id AS id FROM replicate.offered_publications WHERE publisher = $1::int",
		PARAMETERS(integer_to_text(current_publisher)));
	List *publications = NIL;

	for (int i = 0; i < rows->count; i++)
		publications = lappend_int(publications, (int) rows_integer(rows, i, "id"));
	return publications;
}

typedef struct KeyScan
{
	Relation relation;
	SysScanDesc scan;
	HeapTuple tuple;
} KeyScan;

/* Scans by the first column of the primary key, an OID.  Returns false if there is no table. */
static bool
begin_key_scan(KeyScan *scan, const char *table, const char *column, Oid value)
{
	Oid relid = catalog_relid(table);
	ScanKeyData key;

	if (!OidIsValid(relid))
		return false;
	scan->relation = table_open(relid, AccessShareLock);
	ScanKeyInit(&key, get_attnum(relid, column), BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(value));
	scan->scan = systable_beginscan(scan->relation, catalog_relid(psprintf("%s_pkey", table)), true,
									NULL, 1, &key);
	return true;
}

/* Ends the scan when it returns false. */
static bool
next_in_key_scan(KeyScan *scan)
{
	scan->tuple = systable_getnext(scan->scan);
	if (scan->tuple != NULL)
		return true;
	systable_endscan(scan->scan);
	table_close(scan->relation, AccessShareLock);
	return false;
}

static Datum
scanned_value(const KeyScan *scan, const char *column)
{
	bool is_null;

	return heap_getattr(scan->tuple, get_attnum(RelationGetRelid(scan->relation), column),
						RelationGetDescr(scan->relation), &is_null);
}

/* Returns a table's ShapeArticles; during decoding, those that it had then. */
List *
capture_articles_of(Oid relid, bool only_captured)
{
	List *articles = NIL;
	KeyScan scan;

	/* Changes to our tables do not renew it by themselves. */
	if (!HistoricSnapshotActive())
		InvalidateCatalogSnapshot();
	if (!begin_key_scan(&scan, "publication_tables", "relid", relid))
		return NIL;
	while (next_in_key_scan(&scan))
	{
		ShapeArticle *article;

		if (only_captured && !DatumGetBool(scanned_value(&scan, "is_captured")))
			continue;
		article = palloc(sizeof(ShapeArticle));
		article->publication = DatumGetInt32(scanned_value(&scan, "publication_id"));
		article->id = DatumGetInt64(scanned_value(&scan, "id"));
		article->version = DatumGetInt64(scanned_value(&scan, "version"));
		articles = lappend(articles, article);
	}
	return articles;
}

/* Returns the ids of the publications that take a procedure's calls in place of their rows. */
List *
capture_executing_publications(Oid procedure)
{
	List *publications = NIL;
	KeyScan scan;

	InvalidateCatalogSnapshot();
	if (!begin_key_scan(&scan, "publication_objects", "objid", procedure))
		return NIL;
	while (next_in_key_scan(&scan))
		if (DatumGetBool(scanned_value(&scan, "replicates_execution")))
			publications =
				lappend_int(publications, DatumGetInt32(scanned_value(&scan, "publication_id")));
	return publications;
}

static Rows *
load_state(void)
{
	return catalog_query("SELECT * FROM replicate.capture_state WHERE publisher = $1::int",
						 PARAMETERS(integer_to_text(current_publisher)));
}

/* It does not hold for a queue that has lost its last rows. */
XLogRecPtr
capture_load_watermark(void)
{
	Rows *rows =
		catalog_query("SELECT watermark FROM replicate.capture_state WHERE publisher = $1::int"
					  " AND (replicate.queue_head(publisher) < watermark_head) IS NOT TRUE",
					  PARAMETERS(integer_to_text(current_publisher)));

	return rows->count > 0 ? rows_lsn(rows, 0, "watermark") : InvalidXLogRecPtr;
}

/* head is that of this database's queue, and invalid if a distributor has the queue. */
void
capture_store_extent(XLogRecPtr watermark, XLogRecPtr head)
{
	catalog_query(
		"UPDATE replicate.capture_state SET watermark = $1::pg_lsn, watermark_head = $2::pg_lsn"
		" WHERE publisher = $3::int",
		PARAMETERS(lsn_to_text(watermark), lsn_to_text(head), integer_to_text(current_publisher)));
}

void
capture_store_watermark(XLogRecPtr lsn)
{
	capture_store_extent(lsn, InvalidXLogRecPtr);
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
	catalog_query(
		"UPDATE replicate.capture_state SET last_gap = $1, gap_lsn = replicate.queue_head(publisher),"
		" gap_at = clock_timestamp(), last_error = $1,"
		" hint = 'A new slot begins when the transactions that are running have ended.'"
		" WHERE publisher = $2::int",
		PARAMETERS(cause, integer_to_text(current_publisher)));
	catalog_query("SELECT replicate.log_event(NULL, 'gap', $1)", PARAMETERS(cause));
}

/* NULL clears the error. */
void
capture_store_error(const ErrorData *error)
{
	catalog_query("UPDATE replicate.capture_state SET last_error = $1, hint = $2"
				  " WHERE last_error IS DISTINCT FROM $1 AND publisher = $3::int",
				  PARAMETERS(error ? error_summary(error) : NULL, error ? error->hint : NULL,
							 integer_to_text(current_publisher)));
}

int
capture_load_open_segment(void)
{
	Rows *rows = catalog_query(
		"SELECT place FROM replicate.queue_segments WHERE state = 'open' AND publisher = $1::int",
		PARAMETERS(integer_to_text(current_publisher)));

	return (int) rows_integer(rows, 0, "place");
}

int
capture_rotate_segments(bool *is_full)
{
	Rows *rows = catalog_query("SELECT * FROM replicate.rotate_queue($1::int)",
							   PARAMETERS(integer_to_text(current_publisher)));

	*is_full = rows_boolean(rows, 0, "is_full");
	return (int) rows_integer(rows, 0, "segment");
}

void
capture_settle_segments(int pinned_mask, XLogRecPtr head)
{
	catalog_query("UPDATE replicate.queue_segments SET needed_until = $2::pg_lsn"
				  " WHERE state = 'sealed' AND needed_until IS NULL AND $1::int & (1 << place) = 0"
				  " AND publisher = $3::int",
				  PARAMETERS(integer_to_text(pinned_mask), lsn_to_text(head),
							 integer_to_text(current_publisher)));
}
