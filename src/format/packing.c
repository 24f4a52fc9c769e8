/*
 * packing.c
 *	  Compression, for the queue and for the way to a remote distributor.
 */
#include "postgres.h"

#include <lz4.h>

#include "utils/memutils.h"

#include "format/packing.h"

/* Appends one LZ4 block. */
void
packing_append(StringInfo out, Bytes raw)
{
	int bound = Min(LZ4_compressBound(raw.size), (int) MaxAllocSize - out->len - 1);
	int size;

	enlargeStringInfo(out, bound);
	size = LZ4_compress_default(raw.data, out->data + out->len, raw.size, bound);
	if (size <= 0)
		ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				errmsg("a change of %d bytes is too large for the queue", raw.size));
	out->len += size;
}

Bytes
packing_expand(Bytes packed, int raw_size)
{
	char *raw;

	if (raw_size < 0 || !AllocSizeIsValid(raw_size))
		bytes_report_damage();
	raw = palloc(raw_size);
	if (LZ4_decompress_safe(packed.data, raw, packed.size, raw_size) != raw_size)
		bytes_report_damage();
	return (Bytes){raw, raw_size};
}
