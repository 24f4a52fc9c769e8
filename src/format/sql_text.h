/*
 * sql_text.h
 *	  A change as a statement that people can read and run.
 */
#ifndef REPLICATE_SQL_TEXT_H
#define REPLICATE_SQL_TEXT_H

#include "format/frame.h"

extern const char *sql_text_of_operation(Operation operation);
extern char *sql_text_of_change(const Shape *shape, const FrameChange *change);

#endif
