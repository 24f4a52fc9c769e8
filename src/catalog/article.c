/*
 * article.c
 *	  The options under which a table was published.
 *
 * Each shape names a version of them, and versions never change, so a change that has waited in the
 * queue is judged by the options that fit its columns.
 */
#include "postgres.h"

#include "catalog/article.h"
#include "catalog/query.h"

ArticleOptions
article_load_options(int64 version)
{
	ArticleOptions options = {0};
	Rows *rows;

	if (version == 0)
		return options;
	rows =
		catalog_query("SELECT (options).*, attnum FROM replicate.article_versions"
					  " LEFT JOIN unnest((options).columns) attnum ON true WHERE id = $1::bigint",
					  PARAMETERS(integer_to_text(version)));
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
	for (int i = 0; i < rows->count && rows_text(rows, i, "attnum") != NULL; i++)
		options.columns = bms_add_member(options.columns, (int) rows_integer(rows, i, "attnum"));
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
