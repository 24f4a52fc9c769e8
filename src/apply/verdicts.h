/*
 * verdicts.h
 *	  Has a remote publisher evaluate a row filter.
 */
#ifndef REPLICATE_VERDICTS_H
#define REPLICATE_VERDICTS_H

#include "catalog/article.h"
#include "format/row.h"

typedef struct Verdicts Verdicts;

extern Verdicts *verdicts_create(const ArticleOptions *options, const char *parameters,
								 const Shape *shape);
extern void verdicts_expect(Verdicts *verdicts, Row row);
extern bool verdicts_ask(Verdicts *verdicts, Row row);
extern void verdicts_serve(Bytes *request, StringInfo reply);

#endif
