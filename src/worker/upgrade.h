/*
 * upgrade.h
 *	  Guards for new versions, of the extension and of PostgreSQL.
 */
#ifndef REPLICATE_UPGRADE_H
#define REPLICATE_UPGRADE_H

/* The default_version of replicate.control */
#define LIBRARY_VERSION "1.0"

extern void upgrade_close_gate(void);
extern bool upgrade_admits_worker(void);
extern void upgrade_admit_session(void);
extern void upgrade_install_check(void);

#endif
