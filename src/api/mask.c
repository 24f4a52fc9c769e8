/*
 * mask.c
 *	  Overwrites the secrets of connection strings in statements and messages.
 *
 * This runs while errors are reported, on text that may be cut off or no SQL at all.  So it cannot
 * use the server's scanner, and neither allocates nor fails.
 *
 * Of a statement, only string constants among the arguments of our calls are overwritten.  Were it
 * more, a comment would let anybody keep any statement out of the log.
 */
#include "postgres.h"

#include <ctype.h>

#include "parser/parser.h"

#include "api/mask.h"

#define MASK '*'
#define DEEPEST_BODY 4

/* Parts of the names of the functions that take connection strings */
static const char *const calls[] = {"_subscription", "_publisher", "check_setup", "switchover",
									"promote",		 "rejoin",	   "add_peer"};

/* The ends of the keywords whose values are secret */
static const char *const keywords[] = {"password", "client_secret", "client_key", "server_key"};

typedef struct Span
{
	char *start;
	char *end;
} Span;

/* Where a statement stands in one of our calls */
typedef struct Call
{
	bool is_named; /* by the last token */
	int depth;
	bool has_secret; /* in this argument, whose further constants may be parts of it */
} Call;

static Span
span_of(const char *text)
{
	return (Span){unconstify(char *, text), unconstify(char *, text) + strlen(text)};
}

static bool
begins_with(const char *at, const char *end, const char *word)
{
	size_t length = strlen(word);

	return (size_t) (end - at) >= length && pg_strncasecmp(at, word, length) == 0;
}

static bool
names_call(Span span)
{
	for (const char *at = span.start; at < span.end; at++)
		for (size_t i = 0; i < lengthof(calls); i++)
			if (begins_with(at, span.end, calls[i]))
				return true;
	return false;
}

static bool
follows_keyword(const char *start, const char *sign)
{
	while (sign > start && isspace((unsigned char) sign[-1]))
		sign--;
	for (size_t i = 0; i < lengthof(keywords); i++)
		if ((size_t) (sign - start) >= strlen(keywords[i]) &&
			begins_with(sign - strlen(keywords[i]), sign, keywords[i]))
			return true;
	return false;
}

/* Is this the first colon of a URI's authority?  It may also be that of a port. */
static bool
follows_user(const char *start, const char *colon)
{
	while (colon > start && strchr(":/@[ '", colon[-1]) == NULL)
		colon--;
	return colon - start >= 3 && strncmp(colon - 3, "://", 3) == 0;
}

static bool
is_port(const char *at, const char *end)
{
	const char *digits = at;

	while (at < end && isdigit((unsigned char) *at))
		at++;
	return at > digits && (at == end || strchr("/,?'\" ", *at) != NULL);
}

/* Returns where the first secret begins, or NULL. */
static char *
find_secret(Span span)
{
	for (char *at = span.start; at < span.end; at++)
		if ((*at == '=' && follows_keyword(span.start, at)) ||
			(*at == ':' && follows_user(span.start, at) && !is_port(at + 1, span.end)))
			return at + 1;
	return NULL;
}

/* May the text be or quote a statement that calls us? */
bool
mask_finds_call(const char *text)
{
	for (size_t i = 0; i < lengthof(calls); i++)
		if (strcasestr(text, calls[i]) != NULL)
			return true;
	return strcasestr(text, "replicate.") != NULL;
}

bool
mask_finds_secret(const char *text)
{
	return find_secret(span_of(text)) != NULL;
}

/* For a message, in which nothing tells where a secret ends. */
void
mask_rest(char *text)
{
	char *secret = find_secret(span_of(text));

	if (secret != NULL)
		memset(secret, MASK, strlen(secret));
}

static bool
is_word_part(char c)
{
	return isalnum((unsigned char) c) || c == '_' || IS_HIGHBIT_SET(c);
}

/* This and the next three take a token from the start of the rest, and return what it encloses. */
static Span
take_word(Span *rest)
{
	char *start = rest->start;

	while (rest->start < rest->end && (is_word_part(*rest->start) || *rest->start == '$'))
		rest->start++;
	return (Span){start, rest->start};
}

static Span
take_quoted(Span *rest, bool has_escapes)
{
	char quote = *rest->start;
	Span inside = {rest->start + 1, rest->start + 1};

	for (; inside.end < rest->end; inside.end++)
	{
		bool has_next = inside.end + 1 < rest->end;

		if (has_next &&
			(*inside.end == quote ? inside.end[1] == quote : has_escapes && *inside.end == '\\'))
			inside.end++;
		else if (*inside.end == quote)
			break;
	}
	rest->start = Min(inside.end + 1, rest->end);
	return inside;
}

/* A dollar sign that begins no quote encloses nothing. */
static Span
take_dollar_quoted(Span *rest)
{
	char *tag = rest->start++;
	char *last = rest->start;
	Span inside;
	ptrdiff_t length;

	while (last < rest->end && is_word_part(*last))
		last++;
	if (last == rest->end || *last != '$' || isdigit((unsigned char) tag[1]))
		return (Span){tag, tag};

	length = last + 1 - tag;
	inside = (Span){last + 1, last + 1};
	while (inside.end < rest->end &&
		   (rest->end - inside.end < length || memcmp(inside.end, tag, length) != 0))
		inside.end++;
	rest->start = inside.end < rest->end ? inside.end + length : rest->end;
	return inside;
}

static Span
take_constant(Span *rest)
{
	bool has_prefix = begins_with(rest->start, rest->end, "e'");

	if (*rest->start == '$')
		return take_dollar_quoted(rest);
	rest->start += has_prefix;
	return take_quoted(rest, has_prefix || !standard_conforming_strings);
}

/* Passes over a blank or a comment, and says if there was one. */
static bool
skip_space(Span *rest)
{
	char *start = rest->start;
	int depth = 0;

	if (isspace((unsigned char) *start))
		rest->start++;
	else if (begins_with(start, rest->end, "--"))
		while (rest->start < rest->end && *rest->start != '\n' && *rest->start != '\r')
			rest->start++;
	else
		while (rest->start < rest->end && (depth > 0 || begins_with(rest->start, rest->end, "/*")))
		{
			int step = begins_with(rest->start, rest->end, "/*") -
					   begins_with(rest->start, rest->end, "*/");

			depth += step;
			rest->start += step != 0 ? 2 : 1;
		}
	return rest->start > start;
}

static void
mask_constant(Call *call, Span constant)
{
	char *secret = call->has_secret ? constant.start : find_secret(constant);

	call->has_secret = secret != NULL;
	if (secret != NULL)
		memset(secret, MASK, constant.end - secret);
}

static void
follow_punctuation(Call *call, char sign, bool was_named)
{
	if (sign == '(' && (was_named || call->depth > 0))
		call->depth++;
	else if (sign == ')' && call->depth > 0)
		call->depth--;
	if (sign == ';')
		call->depth = 0;
	if (call->depth == 0 || (sign == ',' && call->depth == 1))
		call->has_secret = false;
}

/* Outside a call, a dollar quote may be the body of a DO block or a routine. */
static void
mask_code(Span rest, int nesting)
{
	Call call = {0};

	while (rest.start < rest.end)
	{
		char first = *rest.start;
		bool was_named = call.is_named;

		if (skip_space(&rest))
			continue;
		call.is_named = false;
		if (first == '\'' || first == '$' || begins_with(rest.start, rest.end, "e'"))
		{
			Span constant = take_constant(&rest);

			if (call.depth > 0)
				mask_constant(&call, constant);
			else if (first == '$' && nesting < DEEPEST_BODY)
				mask_code(constant, nesting + 1);
		}
		else if (first == '"' || is_word_part(first))
			call.is_named = names_call(first == '"' ? take_quoted(&rest, false) : take_word(&rest));
		else
			follow_punctuation(&call, *rest.start++, was_named);
	}
}

/* Overwrites each argument of our calls from its first secret on. */
void
mask_arguments(char *sql)
{
	if (mask_finds_secret(sql))
		mask_code(span_of(sql), 0);
}
