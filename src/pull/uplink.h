/*
 * uplink.h
 *	  The subscriber's end of its link to the distributor.
 */
#ifndef REPLICATE_UPLINK_H
#define REPLICATE_UPLINK_H

#include "datatype/timestamp.h"

#include "pull/tunnel.h"
#include "remote/connection.h"

/* See replicate.begin_pulling(). */
typedef struct Dial
{
	char *name;
	char *dsn;
	char *local_dsn;
	bool needs_password;
	char *greeting;
} Dial;

typedef struct Uplink
{
	Tunnel tunnel;
	Dial dial;
	Remote *remote;
	StringInfoData message;
	TimestampTz heard_at;
	TimestampTz asked_at;
	bool awaits_report;
} Uplink;

/* A subscription's sessions and its agent tell each other these by holding a lock. */
typedef enum UplinkFlag
{
	UPLINK_IS_DIALING = 0x5211, /* by the agent, until the link is up */
	UPLINK_IS_UP,				/* by the agent */
	UPLINK_IS_NEEDED,			/* this and the next by sessions */
	UPLINK_REPORT_IS_WANTED
} UplinkFlag;

extern Dial uplink_read_dial(const Rows *rows);
extern Remote *uplink_connect(const Dial *dial);
extern Uplink *uplink_open(Dial dial, bool is_lasting);
extern char *uplink_take_turn(Uplink *uplink, bool asks_now, pgsocket other);

extern void uplink_raise_flag(int32 subscription, UplinkFlag flag);
extern void uplink_lower_flag(int32 subscription, UplinkFlag flag);
extern bool uplink_has_flag(int32 subscription, UplinkFlag flag);

#endif
