/*
 * bytes.h
 *	  Big-endian numbers and strings, written to a buffer and read back with bounds checks.
 */
#ifndef REPLICATE_BYTES_H
#define REPLICATE_BYTES_H

#include "lib/stringinfo.h"
#include "port/pg_bswap.h"

#include "compat.h"

/* A stretch of memory that someone else owns.  The take functions consume it from the front. */
typedef struct Bytes
{
	const char *data;
	int size;
} Bytes;

pg_noreturn extern void bytes_report_damage(void);

static inline Bytes
bytes_of(const StringInfoData *buffer)
{
	return (Bytes){buffer->data, buffer->len};
}

static inline bool
bytes_equal(Bytes a, Bytes b)
{
	return a.size == b.size && memcmp(a.data, b.data, a.size) == 0;
}

static inline uint32
bytes_load32(const char *source)
{
	uint32 value;

	memcpy(&value, source, sizeof(value));
	return pg_ntoh32(value);
}

static inline void
bytes_store32(char *target, uint32 value)
{
	value = pg_hton32(value);
	memcpy(target, &value, sizeof(value));
}

/* Unlike appendBinaryStringInfo(), this is inlined and writes no terminator. */
static inline void
bytes_put(StringInfo buffer, const void *data, int size)
{
	if (unlikely(size >= buffer->maxlen - buffer->len))
		enlargeStringInfo(buffer, size);
	memcpy(buffer->data + buffer->len, data, size);
	buffer->len += size;
}

static inline void
bytes_put8(StringInfo buffer, uint8 value)
{
	bytes_put(buffer, &value, sizeof(value));
}

static inline void
bytes_put16(StringInfo buffer, uint16 value)
{
	value = pg_hton16(value);
	bytes_put(buffer, &value, sizeof(value));
}

static inline void
bytes_put32(StringInfo buffer, uint32 value)
{
	value = pg_hton32(value);
	bytes_put(buffer, &value, sizeof(value));
}

static inline void
bytes_put64(StringInfo buffer, uint64 value)
{
	value = pg_hton64(value);
	bytes_put(buffer, &value, sizeof(value));
}

static inline void
bytes_put_sized(StringInfo buffer, const char *data, int size)
{
	bytes_put32(buffer, size);
	bytes_put(buffer, data, size);
}

static inline void
bytes_put_string(StringInfo buffer, const char *string)
{
	bytes_put_sized(buffer, string, (int) strlen(string));
}

/* The text may be NULL, and keeps its terminator, so that it can be read in place. */
static inline void
bytes_put_text(StringInfo buffer, const char *text)
{
	bytes_put_sized(buffer, text ? text : "", text ? (int) strlen(text) + 1 : 0);
}

/* Starts a sized field whose size is not known yet; pass the result to bytes_end_sized(). */
static inline int
bytes_begin_sized(StringInfo buffer)
{
	bytes_put32(buffer, 0);
	return buffer->len;
}

static inline void
bytes_end_sized(StringInfo buffer, int start)
{
	bytes_store32(buffer->data + start - sizeof(uint32), buffer->len - start);
}

/* Adds an item to a list in text. */
static inline void
append_item(StringInfo list, const char *separator, const char *item)
{
	appendStringInfo(list, "%s%s", list->len > 0 ? separator : "", item);
}

static inline Bytes
bytes_take(Bytes *source, uint32 size)
{
	Bytes front = {source->data, (int) size};

	if (unlikely(size > (uint32) source->size))
		bytes_report_damage();
	source->data += size;
	source->size -= (int) size;
	return front;
}

static inline uint8
bytes_take8(Bytes *source)
{
	return (uint8) *bytes_take(source, 1).data;
}

static inline uint32
bytes_take32(Bytes *source)
{
	return bytes_load32(bytes_take(source, sizeof(uint32)).data);
}

static inline uint64
bytes_take64(Bytes *source)
{
	uint64 high = bytes_take32(source);

	return high << 32 | bytes_take32(source);
}

static inline Bytes
bytes_take_sized(Bytes *source)
{
	return bytes_take(source, bytes_take32(source));
}

static inline char *
bytes_take_string(Bytes *source)
{
	Bytes string = bytes_take_sized(source);

	return pnstrdup(string.data, string.size);
}

static inline char *
bytes_take_text(Bytes *source)
{
	Bytes text = bytes_take_sized(source);

	if (text.size > 0 && text.data[text.size - 1] != '\0')
		bytes_report_damage();
	return text.size > 0 ? unconstify(char *, text.data) : NULL;
}

/* Takes the length of a list, which damage must not turn into a huge allocation. */
static inline int
bytes_take_count(Bytes *source)
{
	uint32 count = bytes_take32(source);

	if (count > source->size / sizeof(uint32))
		bytes_report_damage();
	return (int) count;
}

#endif
