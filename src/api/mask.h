/*
 * mask.h
 *	  Overwrites the secrets of connection strings in statements and messages.
 */
#ifndef REPLICATE_MASK_H
#define REPLICATE_MASK_H

extern bool mask_finds_call(const char *text);
extern bool mask_finds_secret(const char *text);
extern void mask_rest(char *text);
extern void mask_arguments(char *sql);

#endif
