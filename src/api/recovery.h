/*
 * recovery.h
 *	  What SQL needs to know of the server's and the queue's past.
 */
#ifndef REPLICATE_RECOVERY_H
#define REPLICATE_RECOVERY_H

extern void api_note_server_start(void);

#endif
