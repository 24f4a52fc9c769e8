/*
 * tables.h
 *	  What the output plugin knows about each table.
 */
#ifndef REPLICATE_CAPTURE_TABLES_H
#define REPLICATE_CAPTURE_TABLES_H

#include "format/row.h"

typedef struct CapturedTable
{
	MemoryContext context;
	RowEncoder *encoder;
	Bytes shape;

	/* The frame that the shape was last added to, and its index there */
	uint64 frame_serial;
	int shape_index;
} CapturedTable;

extern void captured_tables_init(void);
extern CapturedTable *captured_table(Relation relation);

#endif
