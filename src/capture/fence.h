/*
 * fence.h
 *	  Refuses writes to the tables of a publication that another server publishes.
 */
#ifndef REPLICATE_FENCE_H
#define REPLICATE_FENCE_H

extern void fence_install(void);
extern void fence_check_ddl(int32 publication);

#endif
