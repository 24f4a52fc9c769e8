/*
 * upgrade.h
 *	  Keeps pg_upgrade from a database whose definitions it would damage.
 */
#ifndef REPLICATE_UPGRADE_H
#define REPLICATE_UPGRADE_H

extern void upgrade_install_check(void);

#endif
