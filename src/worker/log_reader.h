/*
 * log_reader.h
 *	  The worker that decodes a database's WAL.
 */
#ifndef REPLICATE_LOG_READER_H
#define REPLICATE_LOG_READER_H

#include "storage/dsm.h"

/* Passed in bgw_extra. */
typedef struct LogReaderStart
{
	dsm_handle channel;
	int registry_index; /* of the queue writer's entry */
} LogReaderStart;

#endif
