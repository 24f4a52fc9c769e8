/*
 * api.h
 *	  What the SQL-callable functions share.
 */
#ifndef REPLICATE_API_H
#define REPLICATE_API_H

#include "fmgr.h"
#include "miscadmin.h"
#include "utils/builtins.h"

#define PG_GETARG_STRING(n) text_to_cstring(PG_GETARG_TEXT_PP(n))

/* Guards what only our SECURITY DEFINER functions may call, also after GRANT ON ALL FUNCTIONS. */
static inline void
api_require_internal_call(void)
{
	if (!superuser())
		ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				errmsg("permission denied for an internal function of replicate"),
				errhint("Use the functions that the manual describes."));
}

#endif
