/*
 * steps.h
 *	  Runs the statements that sql/script and sql/ddl write.
 */
#ifndef REPLICATE_STEPS_H
#define REPLICATE_STEPS_H

#include "apply/destination.h"

extern bool *steps_evaluate_guards(Remote *remote, const Rows *steps);
extern void steps_send(Destination *destination, const Rows *steps, int row);
extern void steps_finish(Destination *destination, const char *verb);

#endif
