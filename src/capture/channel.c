/*
 * channel.c
 *	  The link from the log reader to the queue writer.
 *
 * A process that decodes is left out of other processes' snapshots, so it must write no table.
 * The log reader therefore sends frames to the queue writer, which answers only with the watermark
 * that has become durable.  When either exits, so does the other.
 */
#include "postgres.h"

#include "port/atomics.h"
#include "storage/ipc.h"
#include "storage/proc.h"
#include "storage/shm_mq.h"
#include "utils/memutils.h"

#include "capture/channel.h"
#include "catalog/subscription.h"
#include "mb/pg_wchar.h"

#define RING_SIZE (4 * 1024 * 1024)

typedef struct ChannelHeader
{
	ChannelStart start;
	pg_atomic_uint64 durable_watermark;

	/* The log reader's last words; they cannot follow a message that was cut short. */
	int error_code;
	char error_message[1024];
	char error_hint[512];
} ChannelHeader;

static ChannelHeader *header = NULL;
static shm_mq_handle *ring = NULL;

static void *
ring_address(void)
{
	return (char *) header + MAXALIGN(sizeof(ChannelHeader));
}

static void
attach_ring(shm_mq *queue, dsm_segment *segment)
{
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

	dsm_pin_mapping(segment);
	ring = shm_mq_attach(queue, segment, NULL);
	MemoryContextSwitchTo(caller);
}

dsm_handle
channel_create(ChannelStart start)
{
	dsm_segment *segment = dsm_create(MAXALIGN(sizeof(ChannelHeader)) + RING_SIZE, 0);
	shm_mq *queue;

	header = memset(dsm_segment_address(segment), 0, sizeof(ChannelHeader));
	header->start = start;
	pg_atomic_init_u64(&header->durable_watermark, InvalidXLogRecPtr);
	queue = shm_mq_create(ring_address(), RING_SIZE);
	shm_mq_set_receiver(queue, MyProc);
	attach_ring(queue, segment);
	return dsm_segment_handle(segment);
}

void
channel_watch_sender(BackgroundWorkerHandle *sender)
{
	shm_mq_set_handle(ring, sender);
}

/* Does not wait.  The body lasts until the next call.  Passes on the log reader's error. */
bool
channel_receive(Message *message, Bytes *body)
{
	Size size;
	void *data;
	shm_mq_result result = shm_mq_receive(ring, &size, &data, true);

	if (result == SHM_MQ_WOULD_BLOCK)
		return false;
	if (result == SHM_MQ_DETACHED && header->error_code == 0)
		proc_exit(0);
	if (result == SHM_MQ_DETACHED)
		ereport(ERROR, errcode(header->error_code), errmsg_internal("%s", header->error_message),
				header->error_hint[0] != '\0' ? errhint("%s", header->error_hint) : 0);
	memcpy(message, data, sizeof(Message));
	*body = (Bytes){(char *) data + sizeof(Message), (int) (size - sizeof(Message))};
	return true;
}

void
channel_set_durable(XLogRecPtr watermark)
{
	PGPROC *sender = shm_mq_get_sender(shm_mq_get_queue(ring));

	if (pg_atomic_exchange_u64(&header->durable_watermark, watermark) != watermark &&
		sender != NULL)
		SetLatch(&sender->procLatch);
}

void
channel_attach(dsm_handle handle)
{
	dsm_segment *segment = dsm_attach(handle);

	if (segment == NULL)
		proc_exit(0);
	header = dsm_segment_address(segment);
	shm_mq_set_sender(ring_address(), MyProc);
	attach_ring(ring_address(), segment);
}

bool
channel_is_attached(void)
{
	return ring != NULL;
}

/* The body is head followed by rest.  Only an urgent message is sure to wake the writer. */
void
channel_send(Message message, Bytes head, Bytes rest, bool urgent)
{
	shm_mq_iovec parts[] = {
		{(const char *) &message, sizeof(message)}, {head.data, head.size}, {rest.data, rest.size}};

	if (shm_mq_sendv(ring, parts, lengthof(parts), false, urgent) != SHM_MQ_SUCCESS)
		proc_exit(0);
}

ChannelStart
channel_start(void)
{
	return header->start;
}

XLogRecPtr
channel_durable(void)
{
	return pg_atomic_read_u64(&header->durable_watermark);
}

static void
store_clipped(char *target, int capacity, const char *text)
{
	strlcpy(target, text, pg_mbcliplen(text, (int) strlen(text), capacity - 1) + 1);
}

void
channel_store_error(const ErrorData *error)
{
	store_clipped(header->error_message, sizeof(header->error_message), error_summary(error));
	store_clipped(header->error_hint, sizeof(header->error_hint), error->hint ? error->hint : "");
	header->error_code = error->sqlerrcode;
}
