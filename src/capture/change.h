/*
 * change.h
 *	  Turns one decoded change into a record of a frame.
 */
#ifndef REPLICATE_CHANGE_H
#define REPLICATE_CHANGE_H

#include "replication/reorderbuffer.h"

#include "capture/tables.h"
#include "format/frame.h"

extern void change_encode(FrameBuilder *builder, CapturedTable *table, Relation relation,
						  ReorderBufferChange *change);

#endif
