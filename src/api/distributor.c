/*
 * distributor.c
 *	  What a remote distributor and its publisher call.
 */
#include "postgres.h"

#include "utils/builtins.h"

#include "api/api.h"
#include "catalog/publisher.h"
#include "catalog/role.h"
#include "publisher/link.h"

PG_FUNCTION_INFO_V1(replicate_ask_publisher);

/* Takes a publisher, a query, its parameters, and if it writes.  Returns its first value. */
Datum
replicate_ask_publisher(PG_FUNCTION_ARGS)
{
	const char **parameters;
	Datum *values;
	bool *nulls;
	Rows *rows;
	int count;

	api_require_internal_call();
	deconstruct_array(PG_GETARG_ARRAYTYPE_P(2), TEXTOID, -1, false, TYPALIGN_INT, &values, &nulls,
					  &count);
	parameters = palloc(count * sizeof(char *));
	for (int i = 0; i < count; i++)
		parameters[i] = nulls[i] ? NULL : TextDatumGetCString(values[i]);

	current_publisher = PG_GETARG_INT32(0);
	if (PG_GETARG_BOOL(3))
		publisher_join_transaction();
	rows = publisher_query(PG_GETARG_STRING(1), count, parameters);
	if (rows->count == 0 || rows->ncolumns == 0 || rows->values[0] == NULL)
		PG_RETURN_NULL();
	PG_RETURN_TEXT_P(cstring_to_text(rows->values[0]));
}
