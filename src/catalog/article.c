/*
 * article.c
 *	  The options under which a table was published.
 *
 * Each shape names a version of them, and versions never change, so a change that has waited in the
 * queue is judged by the options that fit its columns.
 */
#include "postgres.h"

#include "catalog/article.h"
#include "catalog/publisher.h"
#include "catalog/query.h"

static Bitmapset *
read_columns(char *array)
{
	Bitmapset *attnums = NULL;

	while (array != NULL && array[0] != '}' && array[1] != '}')
		attnums = bms_add_member(attnums, (int) strtol(array + 1, &array, 10));
	return attnums;
}

ArticleOptions
article_load_options(int64 version)
{
	ArticleOptions options = {version};
	Rows *rows;

	if (version == 0)
		return options;
	rows = catalog_query("SELECT * FROM replicate.options_of_version($1::int, $2::bigint)",
						 PARAMETERS(integer_to_text(current_publisher), integer_to_text(version)));
	if (rows->count == 0 && publisher_is_remote())
		ereport(ERROR, errcode(ERRCODE_OBJECT_IN_USE),
				errmsg("a table's options have not come from the publisher yet"),
				errhint("Try again."));
	if (rows->count == 0)
		bytes_report_damage();
	options.target = rows_text(rows, 0, "target");
	options.scope = rows_text(rows, 0, "scope");
	options.filter = rows_text(rows, 0, "filter");
	options.owner = (Oid) rows_integer(rows, 0, "owner");
	options.is_joined = rows_text(rows, 0, "join_parent") != NULL;
	options.on_insert = rows_text(rows, 0, "on_insert");
	options.on_update = rows_text(rows, 0, "on_update");
	options.on_delete = rows_text(rows, 0, "on_delete");
	options.columns = read_columns(rows_text(rows, 0, "columns"));
	options.is_asked = rows_text(rows, 0, "asked_columns") != NULL;
	options.asked_columns = read_columns(rows_text(rows, 0, "asked_columns"));
	return options;
}

/* Returns NULL if the operation is applied as it is. */
const char *
article_routine(const ArticleOptions *options, Operation operation)
{
	if (operation == OPERATION_INSERT)
		return options->on_insert;
	return operation == OPERATION_UPDATE ? options->on_update : options->on_delete;
}
