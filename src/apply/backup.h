/*
 * backup.h
 *	  Keeps subscribers from getting ahead of the publisher's backups.
 */
#ifndef REPLICATE_BACKUP_H
#define REPLICATE_BACKUP_H

#include "catalog/subscription.h"

#define BACKUP_POLL_MS 200

/* Without sync_with_backup, the backups count as holding everything. */
extern bool backup_holds(const Subscription *subscription, XLogRecPtr lsn);
extern void backup_await(const Subscription *subscription, XLogRecPtr lsn);
extern void backup_await_cut(const Subscription *subscription, XLogRecPtr lsn);
extern void backup_report_wait(XLogRecPtr lsn);

#endif
