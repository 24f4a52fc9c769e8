/*
 * passwords.c
 *	  Keeps the passwords in our functions' arguments out of the server log.
 *
 * By default the server logs every statement that fails.  A call often fails before it reaches us,
 * for a misspelt argument or a missing grant, so its text is all there is to go by.
 */
#include "postgres.h"

#include "tcop/tcopprot.h"

#include "api/passwords.h"

/* Parts of the names of the functions that take connection strings */
static const char *const calls[] = {"_subscription", "_publisher", "check_setup", "switchover",
									"promote",		 "rejoin",	   "add_peer"};

static emit_log_hook_type next_log_hook;

static bool
may_show_password(const char *text)
{
	if (text == NULL || (strcasestr(text, "password") == NULL && strstr(text, "://") == NULL))
		return false;
	for (int i = 0; i < lengthof(calls); i++)
	{
		if (strcasestr(text, calls[i]) != NULL)
			return true;
	}
	return false;
}

static void
hide_passwords(ErrorData *error)
{
	if (!error->hide_stmt && may_show_password(debug_query_string))
		error->hide_stmt = true;
	if (may_show_password(error->context))
		error->hide_ctx = true;
	if (may_show_password(error->internalquery))
	{
		error->internalquery = NULL;
		error->internalpos = 0;
	}
	if (next_log_hook != NULL)
		next_log_hook(error);
}

void
passwords_install_log_hook(void)
{
	next_log_hook = emit_log_hook;
	emit_log_hook = hide_passwords;
}
