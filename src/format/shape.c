/*
 * shape.c
 *	  The description of a published table that travels with its rows.
 *
 * This runs during decoding too, so it reads the caches only and locks no index.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_index.h"
#include "catalog/pg_type.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/syscache.h"

#include "format/shape.h"
#include "format/value.h"

/* Returns the columns of an index that identifies every row at every moment, else NULL. */
static Bitmapset *
identifying_columns(Relation relation, Oid index_id)
{
	HeapTuple tuple = SearchSysCache1(INDEXRELID, ObjectIdGetDatum(index_id));
	Form_pg_index index;
	Bitmapset *columns = NULL;
	bool identifies;

	if (!HeapTupleIsValid(tuple))
		elog(ERROR, "cache lookup failed for index %u", index_id);
	index = (Form_pg_index) GETSTRUCT(tuple);
	identifies = index->indisunique && index->indimmediate && index->indisvalid &&
				 !index->indisexclusion && heap_attisnull(tuple, Anum_pg_index_indpred, NULL);
	for (int i = 0; identifies && i < index->indnkeyatts; i++)
	{
		AttrNumber attnum = index->indkey.values[i];

		identifies = attnum > 0 && TupleDescAttr(relation->rd_att, attnum - 1)->attnotnull;
		columns = bms_add_member(columns, attnum);
	}
	ReleaseSysCache(tuple);
	return identifies ? columns : NULL;
}

/* Returns the index whose columns are the table's key, or InvalidOid. */
Oid
shape_key_index(Relation relation)
{
	List *candidates = RelationGetIndexList(relation);
	ListCell *cell;

	if (relation->rd_rel->relreplident != REPLICA_IDENTITY_FULL)
		return RelationGetReplicaIndex(relation);

	/* The whole old row is logged, so any key will do. */
	if (OidIsValid(relation->rd_pkindex))
		candidates = lcons_oid(relation->rd_pkindex, candidates);
	foreach(cell, candidates)
		if (identifying_columns(relation, lfirst_oid(cell)) != NULL)
			return lfirst_oid(cell);
	return InvalidOid;
}

static bool
is_stored(Form_pg_attribute attribute)
{
	return !attribute->attisdropped &&
		   (!attribute->attgenerated || attribute->attgenerated == ATTRIBUTE_GENERATED_STORED);
}

Shape *
shape_of_relation(Relation relation, List *articles)
{
	TupleDesc descriptor = RelationGetDescr(relation);
	Shape *shape = palloc0(sizeof(Shape));
	Oid key_index = shape_key_index(relation);
	Bitmapset *key = OidIsValid(key_index) ? identifying_columns(relation, key_index) : NULL;

	shape->relid = RelationGetRelid(relation);
	shape->articles = articles;
	shape->name = quote_qualified_identifier(get_namespace_name(RelationGetNamespace(relation)),
											 RelationGetRelationName(relation));
	if (key != NULL)
		shape->identity = IDENTITY_KEY;
	else if (relation->rd_rel->relreplident == REPLICA_IDENTITY_FULL)
		shape->identity = IDENTITY_WHOLE_ROW;
	else
		shape->identity = IDENTITY_NONE;

	shape->columns = palloc0(descriptor->natts * sizeof(ShapeColumn));
	for (int i = 0; i < descriptor->natts; i++)
	{
		Form_pg_attribute attribute = TupleDescAttr(descriptor, i);
		ShapeColumn *column = &shape->columns[shape->ncolumns];

		if (!is_stored(attribute))
			continue;
		shape->ncolumns++;
		column->attnum = attribute->attnum;
		column->name = pstrdup(NameStr(attribute->attname));
		column->declared_type = format_type_with_typemod(attribute->atttypid, attribute->atttypmod);
		column->typmod = attribute->atttypmod;
		column->binary_type =
			value_binary_type(getBaseTypeAndTypmod(attribute->atttypid, &column->typmod));
		column->is_generated = attribute->attgenerated != '\0';
		column->is_always_identity = attribute->attidentity == ATTRIBUTE_IDENTITY_ALWAYS;
		column->is_key = key == NULL || bms_is_member(attribute->attnum, key);
	}
	return shape;
}

/* The one column holds the record. */
Shape *
shape_of_record(Oid relid, int32 publication)
{
	Shape *shape = palloc(sizeof(Shape));
	ShapeArticle *article = palloc0(sizeof(ShapeArticle));

	article->publication = publication;
	*shape = (Shape){
		relid, list_make1(article),		   relid == DDL_RELID ? "DDL" : "CALL", IDENTITY_NONE,
		1,	   palloc(sizeof(ShapeColumn))};
	shape->columns[0] = (ShapeColumn){"record", 1, "text", TEXTOID, -1};
	return shape;
}

/* Keeps only some columns.  If the key is not among them, all of them must identify the row. */
Shape *
shape_narrow(const Shape *shape, const Bitmapset *attnums)
{
	Shape *narrow = memcpy(palloc(sizeof(Shape)), shape, sizeof(Shape));

	narrow->columns = palloc(shape->ncolumns * sizeof(ShapeColumn));
	narrow->ncolumns = 0;
	for (int i = 0; i < shape->ncolumns; i++)
	{
		if (bms_is_member(shape->columns[i].attnum, attnums))
			narrow->columns[narrow->ncolumns++] = shape->columns[i];
		else if (shape->columns[i].is_key && shape->identity == IDENTITY_KEY)
			narrow->identity = IDENTITY_WHOLE_ROW;
	}
	for (int i = 0; i < narrow->ncolumns; i++)
		narrow->columns[i].is_key |= narrow->identity != IDENTITY_KEY;
	return narrow;
}

/* Returns the column's index, or -1. */
int
shape_find_column(const Shape *shape, AttrNumber attnum)
{
	for (int i = 0; i < shape->ncolumns; i++)
		if (shape->columns[i].attnum == attnum)
			return i;
	return -1;
}

Bytes
shape_encode(const Shape *shape)
{
	StringInfoData out;
	ListCell *cell;

	initStringInfo(&out);
	bytes_put32(&out, shape->relid);
	bytes_put32(&out, list_length(shape->articles));
	foreach(cell, shape->articles)
	{
		const ShapeArticle *article = lfirst(cell);

		bytes_put32(&out, article->publication);
		bytes_put64(&out, article->id);
		bytes_put64(&out, article->version);
	}
	bytes_put_string(&out, shape->name);
	bytes_put8(&out, shape->identity);
	bytes_put32(&out, shape->ncolumns);
	for (int i = 0; i < shape->ncolumns; i++)
	{
		const ShapeColumn *column = &shape->columns[i];

		bytes_put_string(&out, column->name);
		bytes_put32(&out, column->attnum);
		bytes_put_string(&out, column->declared_type);
		bytes_put32(&out, column->binary_type);
		bytes_put32(&out, column->typmod);
		bytes_put8(&out, column->is_key);
		bytes_put8(&out, column->is_generated);
		bytes_put8(&out, column->is_always_identity);
	}
	return bytes_of(&out);
}

static List *
take_articles(Bytes *source)
{
	List *articles = NIL;

	for (int count = bytes_take_count(source); count > 0; count--)
	{
		ShapeArticle *article = palloc(sizeof(ShapeArticle));

		article->publication = (int32) bytes_take32(source);
		article->id = (int64) bytes_take64(source);
		article->version = (int64) bytes_take64(source);
		articles = lappend(articles, article);
	}
	return articles;
}

static bool
is_sound_column(const ShapeColumn *column)
{
	return column->attnum > 0 && column->attnum <= MaxHeapAttributeNumber &&
		   column->binary_type == value_binary_type(column->binary_type);
}

/* Is it such as shape_of_relation() or shape_of_record() makes?  Readers rely on that. */
static bool
is_sound(const Shape *shape)
{
	bool has_key = false;

	for (int i = 0; i < shape->ncolumns; i++)
	{
		if (!is_sound_column(&shape->columns[i]))
			return false;
		has_key |= shape->columns[i].is_key;
	}
	if (shape_is_record(shape->relid))
		return shape->ncolumns == 1 && shape->articles != NIL;
	if (shape->identity == IDENTITY_KEY)
		return has_key;
	return shape->identity == IDENTITY_WHOLE_ROW || shape->identity == IDENTITY_NONE;
}

Shape *
shape_decode(Bytes encoded)
{
	Shape *shape = palloc0(sizeof(Shape));

	shape->relid = bytes_take32(&encoded);
	shape->articles = take_articles(&encoded);
	shape->name = bytes_take_string(&encoded);
	shape->identity = bytes_take8(&encoded);
	shape->ncolumns = bytes_take_count(&encoded);
	if (shape->ncolumns > MaxHeapAttributeNumber)
		bytes_report_damage();
	shape->columns = palloc0(shape->ncolumns * sizeof(ShapeColumn));
	for (int i = 0; i < shape->ncolumns; i++)
	{
		ShapeColumn *column = &shape->columns[i];

		column->name = bytes_take_string(&encoded);
		column->attnum = (AttrNumber) bytes_take32(&encoded);
		column->declared_type = bytes_take_string(&encoded);
		column->binary_type = bytes_take32(&encoded);
		column->typmod = (int32) bytes_take32(&encoded);
		column->is_key = bytes_take8(&encoded) != 0;
		column->is_generated = bytes_take8(&encoded) != 0;
		column->is_always_identity = bytes_take8(&encoded) != 0;
	}
	if (!is_sound(shape))
		bytes_report_damage();
	return shape;
}

List *
shape_decode_articles(Bytes encoded)
{
	bytes_take32(&encoded);
	return take_articles(&encoded);
}

/* Returns NULL if the publication has none of them. */
const ShapeArticle *
shape_find_article(const List *articles, int32 publication)
{
	ListCell *cell;

	foreach(cell, articles)
		if (((ShapeArticle *) lfirst(cell))->publication == publication)
			return lfirst(cell);
	return NULL;
}

/* Can rows of the one be read as rows of the other? */
bool
shape_has_same_columns(const Shape *a, const Shape *b)
{
	if (a->identity != b->identity || a->ncolumns != b->ncolumns)
		return false;
	for (int i = 0; i < a->ncolumns; i++)
		if (strcmp(a->columns[i].name, b->columns[i].name) != 0 ||
			a->columns[i].attnum != b->columns[i].attnum ||
			a->columns[i].binary_type != b->columns[i].binary_type ||
			a->columns[i].is_key != b->columns[i].is_key)
			return false;
	return true;
}
