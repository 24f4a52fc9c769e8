/*
 * passwords.c
 *	  Keeps the passwords in our functions' arguments out of the log and the statistics views.
 *
 * A call often fails before it reaches us, for a misspelt argument or a missing grant, and it is
 * logged before it is analyzed.  So its text is all there is to go by.
 */
#include "postgres.h"

#include "executor/executor.h"
#include "parser/analyze.h"
#include "tcop/tcopprot.h"
#include "utils/backend_status.h"

#include "api/mask.h"
#include "api/passwords.h"

static emit_log_hook_type next_log_hook;
static post_parse_analyze_hook_type next_analyze_hook;
static ExecutorStart_hook_type next_executor_hook;

/* The server sets this anew for each message of the client. */
static void
mask_activity(void)
{
	volatile PgBackendStatus *entry = MyBEEntry;

	if (entry == NULL || !mask_finds_secret(entry->st_activity_raw))
		return;
	PGSTAT_BEGIN_WRITE_ACTIVITY(entry);
	mask_arguments(entry->st_activity_raw);
	PGSTAT_END_WRITE_ACTIVITY(entry);
}

static void
mask_field(char *field, bool is_in_call)
{
	if (field != NULL && (is_in_call || mask_finds_call(field)))
		mask_rest(field);
}

/* The client gets the masked fields too.  Only statement logging sets hide_stmt beforehand. */
static void
on_log(ErrorData *error)
{
	bool is_in_call = debug_query_string != NULL && mask_finds_call(debug_query_string);

	if (error->hide_stmt && error->message != NULL)
		mask_arguments(error->message);
	else
		mask_field(error->message, is_in_call);
	mask_field(error->detail, is_in_call);
	mask_field(error->context, is_in_call);
	mask_field(error->internalquery, is_in_call);

	if (is_in_call && mask_finds_secret(debug_query_string))
	{
		error->hide_stmt = true;
		mask_activity();
	}
	if (next_log_hook != NULL)
		next_log_hook(error);
}

/* The source may be a whole script. */
static bool
has_secret(const Query *query, const char *source)
{
	const char *start = source + Max(query->stmt_location, 0);
	char *masked = query->stmt_len > 0 ? pnstrdup(start, query->stmt_len) : pstrdup(start);
	bool differs;

	mask_arguments(masked);
	differs = strncmp(masked, start, strlen(masked)) != 0;
	pfree(masked);
	return differs;
}

/* pg_stat_statements would keep a DO block as it is, but passes over what has no identifier. */
static void
on_analysis(ParseState *state, Query *query, JumbleState *jumble)
{
	if (query->queryId != 0 && state->p_sourcetext != NULL &&
		has_secret(query, state->p_sourcetext))
		query->queryId = 0;
	mask_activity();
	if (next_analyze_hook != NULL)
		next_analyze_hook(state, query, jumble);
}

static void
on_execution(QueryDesc *query, int flags)
{
	mask_activity();
	(next_executor_hook ? next_executor_hook : standard_ExecutorStart)(query, flags);
}

void
passwords_install_hooks(void)
{
	next_log_hook = emit_log_hook;
	emit_log_hook = on_log;
	next_analyze_hook = post_parse_analyze_hook;
	post_parse_analyze_hook = on_analysis;
	next_executor_hook = ExecutorStart_hook;
	ExecutorStart_hook = on_execution;
}
