/*
 * article.h
 *	  The options under which a table was published.
 */
#ifndef REPLICATE_ARTICLE_H
#define REPLICATE_ARTICLE_H

#include "nodes/bitmapset.h"

#include "format/frame.h"

/* In place of a routine's name */
#define ROUTINE_IGNORE "ignore"

/* All zero for a table that is published as it is. */
typedef struct ArticleOptions
{
	int64 version;
	char *target;		/* qualified and quoted; NULL if the table keeps its name */
	char *scope;		/* SQL for its rows in a target that it shares with other partitions */
	Bitmapset *columns; /* attribute numbers; NULL stands for all */
	char *filter;		/* a node tree */
	Oid owner;			/* who evaluates that */
	bool is_asked;		/* only the remote publisher can evaluate it */
	Bitmapset *asked_columns; /* which it reads then */
	bool is_joined;			  /* its rows follow those of a parent */
	char *on_insert;
	char *on_update;
	char *on_delete;
} ArticleOptions;

extern ArticleOptions article_load_options(int64 version);
extern const char *article_routine(const ArticleOptions *options, Operation operation);

static inline bool
article_has_routines(const ArticleOptions *options)
{
	return options->on_insert != NULL || options->on_update != NULL || options->on_delete != NULL;
}

static inline bool
article_ignores(const ArticleOptions *options, Operation operation)
{
	const char *routine = article_routine(options, operation);

	return routine != NULL && strcmp(routine, ROUTINE_IGNORE) == 0;
}

#endif
