/*
 * hiding.h
 *	  Keeps the extension's tables out of built-in logical replication.
 */
#ifndef REPLICATE_HIDING_H
#define REPLICATE_HIDING_H

extern void hiding_install(void);

#endif
