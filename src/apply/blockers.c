/*
 * blockers.c
 *	  Finds the subscriber's rows that hold a value which must be unique.
 */
#include "postgres.h"

#include "apply/blockers.h"
#include "apply/owner.h"
#include "publisher/link.h"

/*
 * For the index named $2, unless it uses a column outside $3: its expressions on a new row, and
 * the condition under which a stored row collides with those.
 */
static const char describe_index[] =
	"SELECT string_agg(format('%s AS e%s', expression, n), ', ') AS candidate,"
	" string_agg(format('(%1$s%2$s %3$s (SELECT e%4$s FROM candidate)'"
	"  || CASE WHEN indnullsnotdistinct"
	"   THEN ' OR num_nulls(%1$s, (SELECT e%4$s FROM candidate)) = 2)' ELSE ')' END,"
	"  expression, ' COLLATE ' || nullif(indcollation[n], 0)::regcollation,"
	"  format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname), n), ' AND ')"
	" || coalesce(' AND ' || min(pg_get_expr(indpred, indrelid)), '') AS collision"
	" FROM pg_index i JOIN pg_class ON pg_class.oid = indexrelid,"
	" generate_series(0, indnkeyatts - 1) n,"
	" format('(%s)', pg_get_indexdef(indexrelid, n + 1, false)) expression, pg_operator o"
	" WHERE indrelid = $1::regclass AND relname = $2 AND o.oid = coalesce("
	"  (SELECT conexclop[n + 1] FROM pg_constraint WHERE conindid = indexrelid AND contype = 'x'),"
	"  (SELECT amopopr FROM pg_amop JOIN pg_opclass c ON amopfamily = opcfamily"
	"   WHERE c.oid = indclass[n] AND amoplefttype = opcintype AND amoprighttype = opcintype"
	"   AND amopstrategy = 3))"
	" AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = indrelid AND attnum > 0"
	"  AND NOT $3::jsonb ? attname AND (attnum = ANY (indkey) OR EXISTS (SELECT FROM pg_depend"
	"   WHERE (classid, objid, refobjid, refobjsubid)"
	"    = ('pg_class'::regclass, indexrelid, indrelid, attnum))))";

/*
 * Returns and locks the rows that keep an insert or update out of a unique or exclusion index, or
 * NULL if the change does not tell.  The target must have a unique key.
 */
RemoteRows *
blockers_find(Destination *destination, const Change *change, const char *index)
{
	Target *target = change->target;
	StringInfo present = makeStringInfo();
	Bitmapset *absent = command_absent_columns(target, change->new_row);
	RemoteRows *description;
	Statement *statement;

	appendStringInfoChar(present, '{');
	for (int i = 0; i < target->shape->ncolumns; i++)
		if (!bms_is_member(i, absent))
			value_append_json(present, target->shape->columns[i].name, InvalidOid, NULL);
	appendStringInfoChar(present, '}');
	description = pipeline_query(destination->remote, describe_index,
								 (Arguments){PARAMETERS(target->name, index, present->data)});
	if (remote_text(description, 0, "collision") == NULL)
		return NULL;
	statement = statement_find_blockers(target, absent, remote_string(description, 0, "candidate"),
										remote_text(description, 0, "collision"));
	return command_query(destination,
						 command_for_row(statement, change_key_row(change), change->new_row));
}

/*
 * Returns, in the key's order, the duplicates under a deferrable key that the open transaction has
 * written, or those that it has not.  The latter cannot be the publisher's rows if it has that key
 * too; if it does not, there are none to return.
 */
RemoteRows *
blockers_find_deferred(Destination *destination, const Statement *check, bool written)
{
	const Target *target = check->target;
	const DeferrableKey *key = check->form.key;
	Rows *same = publisher_query("SELECT FROM pg_index WHERE indrelid = $1::oid AND indisunique"
								 " AND indexrelid = to_regclass($2)",
								 PARAMETERS(integer_to_text(target->shape->relid), key->name));

	destination_use_planner(destination, PLANNER_ORDINARY);
	return owner_query(
		destination, target,
		psprintf(
			"SELECT t.* FROM %s t WHERE %s AND age(xmin) %s 0 AND (tableoid, ctid) IN"
			" (SELECT tableoid, ctid FROM (SELECT tableoid, ctid, count(*) OVER (PARTITION BY %s)"
			" FROM %s WHERE %s) s WHERE count > 1) ORDER BY %s FOR UPDATE",
			target->relation, same->count > 0 ? "true" : "false", written ? "<=" : ">",
			key->columns, target->relation, key->comparable, key->columns));
}
