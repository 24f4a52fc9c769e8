/*
 * filter.h
 *	  Evaluates a row filter.
 */
#ifndef REPLICATE_FILTER_H
#define REPLICATE_FILTER_H

#include "executor/tuptable.h"

#include "apply/verdicts.h"
#include "catalog/article.h"

typedef struct Filter Filter;

extern Node *filter_bind(const char *tree, const char *parameters);
extern Node *filter_without_parameters(Node *expression);
extern Filter *filter_create(const ArticleOptions *options, const char *parameters,
							 const Shape *shape);
extern bool filter_passes_row(Filter *filter, Row row);
extern bool filter_passes_slot(Filter *filter, TupleTableSlot *slot);
extern Verdicts *filter_verdicts(const Filter *filter);

#endif
