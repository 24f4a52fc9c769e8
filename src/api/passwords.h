/*
 * passwords.h
 *	  Keeps the passwords in our functions' arguments out of the server log.
 */
#ifndef REPLICATE_PASSWORDS_H
#define REPLICATE_PASSWORDS_H

extern void passwords_install_log_hook(void);

#endif
