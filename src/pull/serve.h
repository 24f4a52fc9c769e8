/*
 * serve.h
 *	  Runs a pull subscriber's requests on the distributor.
 */
#ifndef REPLICATE_SERVE_H
#define REPLICATE_SERVE_H

#include "fmgr.h"

extern char *serve_begin(FunctionCallInfo fcinfo);
extern char *serve_run(const char *function, const char *request, const char *clients);

#endif
