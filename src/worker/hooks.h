/*
 * hooks.h
 *	  What ordinary sessions tell the workers, at commit and before drops.
 */
#ifndef REPLICATE_HOOKS_H
#define REPLICATE_HOOKS_H

#include "worker/registry.h"

extern void hooks_install(void);
extern void hooks_restart_at_commit(WorkerKind kind, int32 subscription);
extern bool hooks_have_restarts(void);
extern void hooks_wake_workers_at_commit(void);

#endif
