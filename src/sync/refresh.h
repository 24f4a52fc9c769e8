/*
 * refresh.h
 *	  Refreshes the subscriber of a snapshot publication.
 */
#ifndef REPLICATE_REFRESH_H
#define REPLICATE_REFRESH_H

extern void refresh_subscriber(int32 id, bool only_if_due);

#endif
